"""How far a run's answers are from stock's. An answer is each document's log-likelihoods."""

Answer = list[list[float]]

NEAR_TIE = 0.5  # nats: one step of a bf16 logit between 64 and 128, where GPT-2's lie


def of_choices(got: Answer, expected: Answer) -> dict[str, float]:
    pairs = list(zip(got, expected, strict=True))
    # By stock's scores, how far the ending chosen here lies behind the best one.
    losses = [max(theirs) - theirs[ours.index(max(ours))] for ours, theirs in pairs]
    gaps = [abs(a - b) for ours, theirs in pairs for a, b in zip(ours, theirs, strict=True)]
    return {
        "changed": sum(loss > 0 for loss in losses),
        "changed_beyond_near_ties": sum(loss > NEAR_TIE for loss in losses),
        "largest_score_gap": max(gaps),
    }


def of_perplexity(got: Answer, expected: Answer) -> dict[str, float]:
    ours, theirs = (sum(map(sum, answer)) for answer in (got, expected))
    return {"relative_score_gap": abs(ours / theirs - 1)}
