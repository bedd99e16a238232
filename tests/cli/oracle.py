"""What `score` should find, from transformers and the manual's description of windows."""

import torch
from transformers import AutoTokenizer


def tokens_of(checkpoint, texts):
    tokenizer = AutoTokenizer.from_pretrained(checkpoint.path)
    encoded = [tokenizer.encode(text) for text in texts if text.strip()]
    return [tokens for tokens in encoded if len(tokens) > 1]


def distributions(checkpoint, tokens, window, stride, bos=None):
    """[N - 1, V]. `bos` takes the first place of each later window."""
    rows, done = [checkpoint.reference(tokens[:window])], window
    while done < len(tokens):
        new = min(stride, len(tokens) - done)
        done += new
        first, *rest = tokens[done - window : done]
        rows.append(checkpoint.reference([first if bos is None else bos, *rest])[-new:])
    return torch.cat(rows)


def logprobs(checkpoint, texts, window, stride):
    found = [
        distributions(checkpoint, tokens, window, stride)[range(len(tokens) - 1), tokens[1:]]
        for tokens in tokens_of(checkpoint, texts)
    ]
    return torch.cat(found).double()


def standard_error(values, lengths):
    """Of the mean: the larger of that over documents, and that over stretches of 256 or more."""
    documents = values.split(lengths)
    stretches = [part for it in documents for part in it.tensor_split(max(len(it) // 256, 1))]
    return max(
        torch.stack([(it - values.mean()).sum() for it in samples]).std() * len(samples) ** 0.5
        for samples in (documents, stretches)
    ) / len(values)


def divergences(first, second, texts, window, stride, top):
    """At each token: the exact KL, its bound from `top` ids, their mass, and top-1 agreement."""
    documents = tokens_of(first, texts)
    log_p, log_q = (
        torch.cat([distributions(model, tokens, window, stride) for tokens in documents]).double()
        for model in (first, second)
    )
    return between(log_p, log_q, top)


def between(log_p, log_q, top):
    ids, width = log_p.topk(top).indices, log_q.shape[1]
    # An id that the second head lacks goes into the last bucket, with all that are not in the top.
    p, q = (x.exp().gather(1, ids.clamp(max=width - 1)) * (ids < width) for x in (log_p, log_q))
    p, q = (torch.cat([x, 1 - x.sum(1, keepdim=True)], 1) for x in (p, q))
    exact = (log_p[:, :width].exp() * (log_p[:, :width] - log_q)).sum(1)
    bound = (torch.xlogy(p, p) - torch.xlogy(p, q)).sum(1)
    return exact, bound, 1 - p[:, -1], log_p.argmax(1) == log_q.argmax(1)
