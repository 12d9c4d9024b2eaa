"""A one-player game of TextArena as an environment. It needs: pip install textarena"""

import random
import re
import threading

import textarena

SEEDING = threading.Lock()


class Game:
    def reset(self, game, seed):
        self.game = textarena.make(f"{game}-raw")  # without wrappers, which would repeat the history in every turn
        # TextArena seeds Python's own generator, which all episodes' threads share.
        with SEEDING:
            state = random.getstate()
            self.game.reset(num_players=1, seed=seed)
            random.setstate(state)
        return self.news()

    def step(self, message):
        # The game wants "[7]". A model this small seldom writes that, so its first number counts as its move.
        number = re.search(r"\d{1,9}", message["content"])
        done, _ = self.game.step(f"[{number[0]}]" if number else "")
        if done:
            rewards, _ = self.game.close()
            return None, rewards[0], True
        return self.news(), 0.0, False

    def news(self):
        _, messages = self.game.get_observation()
        return "\n".join(text for sender, text, _ in messages if sender == textarena.GAME_ID)
