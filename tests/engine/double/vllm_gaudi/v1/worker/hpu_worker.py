from vllm_gaudi.v1.worker.hpu_model_runner import HPUModelRunner


def start_runner(*args):
    runner = HPUModelRunner(*args)
    runner.warmup_model()
    return runner
