"""`patch`: puts our ops into the models of transformers and diffusers."""
