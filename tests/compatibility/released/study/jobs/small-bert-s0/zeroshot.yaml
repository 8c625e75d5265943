format: 1
method: zeroshot
data: /RELEASED/questions.jsonl
