"""What `/metrics` reports to Prometheus."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.responses = Counter("bd3lm_responses", "HTTP responses.", ["status"], registry=registry)
        self.prompt_tokens = Counter("bd3lm_prompt_tokens", "Tokens of the prompts.", registry=registry)
        self.completion_tokens = Counter(
            "bd3lm_completion_tokens", "Tokens of finished choices.", registry=registry
        )
        self.passes = Counter("bd3lm_passes", "Passes that finished choices took part in.", registry=registry)
        self.running = Gauge("bd3lm_running_choices", "Choices in the batch.", registry=registry)
        self.waiting = Gauge("bd3lm_waiting_choices", "Choices that wait for a place.", registry=registry)
        self.first_token = Histogram(
            "bd3lm_time_to_first_token_seconds", "From a request to its first text.", registry=registry
        )
