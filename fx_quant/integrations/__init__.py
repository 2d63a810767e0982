"""Code that is specific to a modelling library. None imports its library until a model of that is used."""

from fx_quant.integrations import accelerate, diffusers, huggingface_hub, sentence_transformers, transformers
from fx_quant.model import libraries

libraries.LIBRARIES += [
    transformers.Transformers(),
    diffusers.Diffusers(),
    sentence_transformers.SentenceTransformers(),
    huggingface_hub.HubMixin(),  # Last, because it may join any library's class.
]
libraries.OFFLOADERS += [accelerate.Accelerate(), diffusers.GroupOffloading()]
