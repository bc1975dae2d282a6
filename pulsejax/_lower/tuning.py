from pulsejax._plan.plan import Plan, Step


class Tuner:
    def __init__(self, plan: Plan, platform: str) -> None:
        pass

    def tune(self, step: Step) -> Step:
        return step
