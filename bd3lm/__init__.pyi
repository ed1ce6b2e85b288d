from .api import run as run
from .data.batch import PackedBatch as PackedBatch
from .diffusion.noise.base import Draw as Draw
from .diffusion.noise.base import Noise as Noise
from .diffusion.noise.schedules import Schedule as Schedule
from .diffusion.objectives.ar import AR as AR
from .diffusion.objectives.bd3lm import Objective as Objective
from .diffusion.objectives.mdlm import MDLM as MDLM
from .diffusion.processes.base import Process as Process
from .errors import UserError as UserError
from .evaluation.mask_plot import plot_attention_mask as plot_attention_mask
from .model import Model as Model
from .model import load as load
from .models.backbones.base import Backbone as Backbone
from .models.backbones.dit import DiT as DiT
from .models.head import Head as Head
from .models.network import Network as Network
from .registry import register as register
from .samplers.denoisers.base import Denoiser as Denoiser
from .samplers.engine import Engine as Engine
from .samplers.outputs import Sample as Sample
from .samplers.outputs import TextUpdate as TextUpdate
from .samplers.params import SamplingParams as SamplingParams
from .samplers.rules.base import RevealRule as RevealRule
from .samplers.rules.proposer import Proposer as Proposer
from .samplers.sampler import BD3LMSampler as BD3LMSampler

__version__: str
