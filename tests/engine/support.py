"""Running the user's own code, which may raise, inside a training step."""

from tests.helpers import Net


class OwnError(Exception):
    pass


def running(action):
    class Checked(Net):
        def loss(self, prediction, target):
            action(prediction, target)
            return super().loss(prediction, target)

    return Checked
