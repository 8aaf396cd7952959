"""Generates src/engine/comfyui/catalogue.json from a ComfyUI checkout's own classes, using only meta tensors.

A specimen is a model's state dict of meta tensors. A seed is the config from which a specimen is built.

diffusion_seeds, encoder_seeds   the sizes that build each model; a new class in ComfyUI needs a line here
published_names                  the names that files have, where they differ from the classes'
diffusion, encoders              build a specimen of each model, and detect and load it as ComfyUI does
add_ons                          the keys that mark a ControlNet, an image encoder or another unquantized model
recognition                      which keys and sizes select a model, and which shapes its detection reads
trial                            which layers load quantized
catalogue                        the file: assembling it, writing it, and looking things up in it
savings                          what `--savings` prints: the counts, and the models that shrink little at 8 bits
"""
