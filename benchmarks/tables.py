"""The command line of a script whose functions each yield the rows of one Markdown table."""

import argparse


def print_selected_table(row_generators, description, option_name, default_value):
    """Print the table that the command line selects from `row_generators`, a mapping from table name to function.

    Each function takes one integer, the value of `--option_name`, and yields the header row first.
    """
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("table", choices=row_generators)
    parser.add_argument(f"--{option_name}", type=int, default=default_value)
    arguments = parser.parse_args()
    for row_index, row in enumerate(row_generators[arguments.table](getattr(arguments, option_name))):
        print("|", " | ".join(map(str, row)), "|", flush=True)
        if row_index == 0:
            print("|---" * len(row) + "|")
