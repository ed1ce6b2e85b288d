# `make` gives the table and the figure, in outputs/report. If it is interrupted, it keeps the training that is done.
SWEEP := bd3lm --config-dir configs -m hydra/launcher=joblib hydra.launcher.n_jobs=2
METHODS := experiment=planning method=ar,block2,block3,block4,mdlm

.PHONY: study rates

study: graphs/train-5.jsonl
	$(SWEEP) $(METHODS) edges=2,3,4,5 seed=1,2,3 hydra.sweep.dir=outputs/models
	bd3lm mode=report report.runs=outputs/models report.metric=val_reward report.x=edges \
		'report.group_by=[algo,block_size]' hydra.run.dir=outputs/report

# The search from which configs/method/ has its learning rates.
rates: graphs/train-5.jsonl
	$(SWEEP) $(METHODS) edges=5 optim.lr=7.5e-4,1.5e-3,3e-3,6e-3,1.2e-2 seed=0 split=valid hydra.sweep.dir=outputs/rates
	bd3lm mode=report report.runs=outputs/rates hydra.run.dir=outputs/rates-report

graphs/train-5.jsonl:
	python planning.py
