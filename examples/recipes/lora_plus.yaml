# LoRA+ (Hayou et al., 2024): B learns faster than A. The ratio of 16 is the paper's suggestion; the
# other numbers are illustrative. The names are PEFT's, which has frozen the base model already.
optimizer: adamw
lr: 5e-5
schedule: [{warmup: 3%}, cosine]
rules:
  - {name: embeddings, match: "lora_embedding_{A,B}", lr: 1e-6, optional: true}
  - {name: B, match: lora_B, lr_mult: 16}
