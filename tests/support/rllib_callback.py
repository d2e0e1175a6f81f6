"""A callback in RLlib's style that needs no Ray."""


class Tidy:
    """Reads and deletes what it has logged. It runs both inside and outside RLlib."""

    SEEN = ([2, 2, True], [3, 5, False], [3, 3, True])  # for rounds of 2, 3 and 3 episodes

    def __init__(self):
        self.seen = []

    def on_episode_end(self, *, metrics_logger, **kwargs):
        metrics_logger.log_value("ended", 1, reduce="sum", clear_on_reduce=True)
        metrics_logger.log_value("ever", 1, reduce="lifetime_sum")
        assert "ever" in metrics_logger and metrics_logger.peek("absent", default=0) == 0

    def on_train_result(self, *, metrics_logger, result, **kwargs):
        key = ("env_runners", "ever")
        self.seen.append([result["env_runners"]["ended"], metrics_logger.peek(key)])
        if len(self.seen) == 2:
            metrics_logger.delete(*key)
        self.seen[-1].append(key in metrics_logger)
