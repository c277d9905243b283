"""What the demo model can draw, and the many ways to ask for it."""

import random
from dataclasses import dataclass

COLOURS = {
    "red": (225, 30, 35),
    "green": (30, 170, 60),
    "blue": (30, 70, 220),
    "yellow": (250, 225, 30),
    "white": (248, 248, 248),
    "black": (12, 12, 12),
    "orange": (250, 140, 20),
    "purple": (130, 40, 170),
    "pink": (250, 150, 195),
    "cyan": (40, 215, 230),
    "grey": (128, 128, 128),
    "brown": (120, 72, 36),
}
SHAPES = ("circle", "square", "triangle")

_SYNONYMS = {
    "circle": ("disc", "ball", "dot", "sun"),
    "square": ("box", "block", "cube", "tile"),
    "triangle": ("pyramid", "cone"),
    "grey": ("gray",),
    "purple": ("violet",),
    "background": ("backdrop", "field", "wall", "sky", "canvas"),
}
_TEMPLATES = {
    "a {colour} {shape} on a {ground} {background}": 20,
    "{colour} {shape} on {ground} {background}": 4,
    "a {colour} {shape} on {ground}": 4,
    "{colour} {shape} on {ground}": 4,
    "{colour} {shape}, {ground} {background}": 3,
    "a {colour} {shape} against a {ground} {background}": 2,
    "a {colour} {shape} in front of a {ground} {background}": 1,
    "one {colour} {shape} over {ground}": 1,
    "a {ground} {background} with a {colour} {shape}": 3,
    "on a {ground} {background}, a {colour} {shape}": 2,
    "{ground} {background}, {colour} {shape}": 2,
    "the {shape} is {colour} and the {background} is {ground}": 2,
    "a {shape} in {colour} on a {ground} {background}": 1,
    "a {colour} {shape}": 4,
    "{colour} {shape}": 2,
    "a {shape} on a {ground} {background}": 2,
    "a {ground} {background}": 1,
    "a {shape}": 1,
    "{shape}": 1,
    "": 7,
}
_OPENINGS = ("a picture of", "an image of", "a photo of", "draw", "please draw me", "a drawing of")
_ENDINGS = (".", ".", "!", ", flat colours", ", high quality", ", simple and clean", ", 4k", "\n")
_ADJECTIVES = ("big", "small", "large", "bright", "dark", "plain", "solid", "simple", "nice")
_ALPHABETS = ("etaoinshrdlucmfwypvbgk",) * 12 + (
    "0123456789",
    "éüñçøåß",
    "абвгдеклмн",
    "山水日月花鳥",
)


@dataclass(frozen=True)
class Scene:
    shape: str
    colour: str
    ground: str

    def __str__(self) -> str:
        return f"a {self.colour} {self.shape} on a {self.ground} background"


def all_scenes() -> list[Scene]:
    return [Scene(s, c, g) for s in SHAPES for c in COLOURS for g in COLOURS if c != g]


def _unknown_word(rng: random.Random) -> str:
    return "".join(rng.choices(rng.choice(_ALPHABETS), k=rng.randint(2, 8)))


def _spell(word: str, rng: random.Random) -> str:
    return rng.choice(_SYNONYMS[word]) if word in _SYNONYMS and rng.random() < 0.25 else word


def describe(scene: Scene, rng: random.Random, unknown_words: int = 0) -> tuple[str, list[bool]]:
    """A prompt, and whether it names the shape, the colour and the ground."""
    (template,) = rng.choices(list(_TEMPLATES), list(_TEMPLATES.values()))
    slots = {name: _spell(word, rng) for name, word in vars(scene).items()}
    for name in ("colour", "ground"):
        if rng.random() < 0.08:
            slots[name] = f"{rng.choice(_ADJECTIVES)} {slots[name]}"
    text = template.format(**slots, background=_spell("background", rng))
    if rng.random() < 0.7:
        text = text.replace("a orange", "an orange")
    if text and rng.random() < 0.15:
        text = f"{rng.choice(_OPENINGS)} {text}"
    if text and rng.random() < 0.2:
        text += rng.choice(_ENDINGS)
    words = text.split(" ") if text else []
    for _ in range(unknown_words):
        place = rng.choice((0, len(words), len(words), rng.randint(0, len(words))))
        words.insert(place, _unknown_word(rng))
    (recase,) = rng.choices((str, str.capitalize, str.title, str.upper), (14, 3, 2, 2))
    return recase(" ".join(words)), [f"{{{name}}}" in template for name in vars(scene)]
