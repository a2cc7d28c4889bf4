"""Draws the README's chart from the rates that `make bench` has written."""

import json
from pathlib import Path

import matplotlib.pyplot as plt
from conftest import PEERS, RATES_FILE

TITLES = {
    "tokens": "Tokens",
    "rows": "Small rows",
    "ragged": "Padded arrays",
    "blobs": "Large blobs",
    "photos": "JPEG photographs, cropped",
    "tokens-in-parquet": "Tokens in Parquet",
    "tokens-in-jsonl": "Tokens in JSON Lines",
    "blobs-in-webdataset": "Large blobs in WebDataset",
}


def main():
    rates = json.loads(RATES_FILE.read_text())
    plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "shmstream"}
    figure, axes = plt.subplots(figsize=(8, 3.2), layout="constrained")
    for name, title in TITLES.items():
        best = max((each for each in rates[name] if each.startswith(PEERS)), key=rates[name].get)
        ratio = rates[name]["shmstream-native"] / rates[name][best]
        label = f"{ratio:.1f}\N{MULTIPLICATION SIGN} {best.partition('-')[0]}"
        axes.bar_label(axes.barh(title, ratio, color="#2a6f97"), [label], padding=4)
    axes.margins(x=0.2)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_xlabel("Shuffled samples per second, as a multiple of the fastest peer's (2 cores)")
    figure.savefig(Path(__file__).parents[1] / "docs/speed.svg", metadata={"Date": None})


if __name__ == "__main__":
    main()
