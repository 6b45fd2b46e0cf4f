# LoRA+ (Hayou et al., 2024): B learns faster than A, and so does all that has one dimension, such
# as DoRA's magnitudes. The names are PEFT's, which has frozen the base model already. The peak, the
# ratio and the schedule are illustrative: for RoBERTa the authors take 1e-4, 20 and `linear`.
# Source: github.com/nikhil-ghosh-berkeley/loraplus, lora_plus.py and
# glue/scripts/run_roberta_lora.sh.
optimizer: adamw
lr: 5e-5
schedule: [{warmup: 3%}, cosine]
rules:
  - {name: embeddings, match: "lora_embedding_{A,B}", lr: 1e-6, optional: true}
  - {name: B, match: lora_B, lr_mult: 16}
  - {name: B, kind: [bias, norm, vector], lr_mult: 16, optional: true}
