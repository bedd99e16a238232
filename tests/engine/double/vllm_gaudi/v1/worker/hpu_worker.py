from vllm_gaudi.v1.worker.hpu_model_runner import HPUModelRunner


class HPUWorker:
    def __init__(self, *args):
        self.model_runner = HPUModelRunner(*args)
        self.model_runner.load_model()
        self.model_runner.warmup_model()
