# `make` gives the table and the figure, in outputs/report. If it is interrupted, it keeps the training that is done.
BD3LM := bd3lm --config-dir configs
SWEEP := $(BD3LM) -m hydra/launcher=joblib hydra.launcher.n_jobs=2
SOLVE := $(SWEEP) experiment=puzzles mode=eval loader.eval_batch_size=100

.PHONY: study rates faster

study: puzzles/train.jsonl
	$(SWEEP) experiment=sudoku method=mdlm,ar seed=1,2,3 hydra.sweep.dir=outputs/models \
		'hydra.sweep.subdir=$${algo.name}-$${seed}'
	$(SOLVE) 'checkpoint=outputs/models/mdlm-*/checkpoints/step-*' eval.num_draws=1 \
		sampling=ordered sampling.order=random,leftmost,top_probability,margin hydra.sweep.dir=outputs/solved/mdlm
	$(SOLVE) 'checkpoint=outputs/models/ar-*/checkpoints/step-*' sampling=ar hydra.sweep.dir=outputs/solved/ar
	bd3lm mode=report report.runs=outputs/solved report.metric=reward report.x=step \
		'report.group_by=[algo,sampling.order]' hydra.run.dir=outputs/report

# After `make`: the methods for fewer passes, from the first seed's model. The plots are in outputs/faster.
faster:
	$(SWEEP) experiment=further refinement=plain,certainty,self_correcting,self_conditioning,sdtt \
		hydra.sweep.dir=outputs/further 'hydra.sweep.subdir=$${hydra:runtime.choices.refinement}'
	$(BD3LM) experiment=faster hydra.run.dir=outputs/faster

# The search from which configs/method/ has its learning rates.
rates: puzzles/train.jsonl
	$(SWEEP) experiment=sudoku method=mdlm,ar optim.lr=1.5e-3,3e-3,6e-3,1.2e-2,2.4e-2 seed=0 split=valid hydra.sweep.dir=outputs/rates
	bd3lm mode=report report.runs=outputs/rates hydra.run.dir=outputs/rates-report

puzzles/train.jsonl:
	python sudoku.py
