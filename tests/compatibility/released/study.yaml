{
  "out": "/RELEASED/study",
  "data": "/RELEASED/documents",
  "sizes": {
    "small": {
      "model": {
        "layers": 1,
        "width": 16,
        "heads": 2,
        "init_std": 0.1
      }
    }
  },
  "objectives": [
    "hybpre",
    {
      "bert": {
        "objective": "bert",
        "model": {
          "positions": "learned",
          "norm_placement": "post",
          "embedding_norm": true,
          "head_transform": true
        }
      }
    }
  ],
  "set": {
    "data": {
      "workers": 0
    },
    "train": {
      "steps": 12,
      "global_batch": 4,
      "precision": "fp32",
      "log_every": 1,
      "validate_rows": 4
    },
    "optimizer": {
      "lr": 0.003,
      "eps": 1e-06,
      "warmup": 0.25
    },
    "tracking": {
      "enabled": false
    },
    "train.steps": 300,
    "train.log_every": 100,
    "optimizer.lr": 0.01
  },
  "evaluations": {
    "perplexity": {},
    "infill": {
      "gaps": 8
    },
    "zeroshot": {
      "data": "/RELEASED/questions.jsonl"
    },
    "finetune": {
      "task": "classification",
      "data": "/RELEASED/labelled",
      "attention": [
        "causal",
        "bidirectional"
      ],
      "lr": 0.01,
      "batch": 8,
      "seed": 0,
      "epochs": 4,
      "precision": "fp32"
    }
  }
}
