"""The largest spaces that can be sampled, and the largest on which training fits in memory."""

from rpgrad.errors import InputError

MAX_SPACE_SIZE = 2**17  # coordinates; an Atari frame has 100,800
MAX_POLICY_INPUT_SIZE = 2**15  # continuous coordinates plus options; four stacked frames of 84 × 84 have 28,224
MAX_POLICY_OUTPUT_SIZE = 20_000  # continuous coordinates plus options; chess has 4,672 moves
MAX_TABLE_SIZE = 10_000_000  # entries of a tabular policy, or weights of a network's first or last layer


def check_size(description: str, size: int, limit: int, advice: str) -> None:
    """Raise `InputError` if `size` exceeds `limit`. `description` has a placeholder for the size."""
    if size > limit:
        raise InputError(f"{description.format(f'{size:,}')}, above the limit of {limit:,}. {advice}")
