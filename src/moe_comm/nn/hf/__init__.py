"""What `parallelize` needs from Transformers, Accelerate and PEFT, imported only when used."""
