"""Fine-tune a language model with LoRA and Hugging Face's Trainer, together with whoever else runs this.

    pip install ".[transformers]" peft
    python examples/lora.py                                             # begins a run, and prints its address
    python examples/lora.py --initial-peers ADDRESS --text my-text.txt  # joins it

It runs under torchrun too. Only the adapter's gradients travel in a round. For peers on several machines,
give every one the address that `collabopt bootstrap` prints.
"""

import argparse
import secrets
from pathlib import Path
from pydoc_data.topics import topics

import torch
from accelerate.utils import broadcast_object_list
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

import collabopt
from collabopt.integrations.transformers import collaborate

BATCH, HELD_OUT = 4, 8


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--initial-peers", nargs="+", default=[])
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on the Hub, or a folder")
    parser.add_argument("--text", type=Path, help="by default, Python's language reference")
    parser.add_argument("--context", type=int, default=64, help="tokens in a sample")
    parser.add_argument("--rounds", type=int, default=50)
    parser.add_argument("--target-batch-size", type=int, default=16)
    parser.add_argument("--min-peers", type=int, default=1)
    parser.add_argument("--output", default="lora-adapter", help="give each peer on a machine its own")
    args = parser.parse_args()
    if args.text and not args.text.is_file():
        parser.error(f"There is no file {args.text}.")
    return args


def load_samples(args):
    text = args.text.read_text(errors="replace") if args.text else "\n".join(topics.values())
    tokens = torch.tensor(AutoTokenizer.from_pretrained(args.model)(text, verbose=False).input_ids)
    rows = [row for row in tokens.split(args.context) if len(row) == args.context]
    if len(rows) <= HELD_OUT:
        raise SystemExit(f"The text has {len(tokens)} tokens. Give {(HELD_OUT + 1) * args.context} or more.")
    return [{"input_ids": row, "labels": row} for row in rows]


def main():
    args = parse_arguments()
    samples = load_samples(args)
    lora = LoraConfig(r=8, lora_alpha=32, task_type="CAUSAL_LM", fan_in_fan_out=True)
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(args.model), lora)
    training = TrainingArguments(
        args.output,
        per_device_train_batch_size=BATCH,
        learning_rate=2e-3,
        # The most that this peer could need to give. The run ends sooner if others help.
        max_steps=args.rounds * args.target_batch_size,
        logging_steps=10,
        save_strategy="no",
        ddp_find_unused_parameters=False,
    )
    # Trainer's default seed would give every peer the same batches. A node's ranks need one seed.
    (training.data_seed,) = broadcast_object_list([secrets.randbits(31)])
    trainer = Trainer(model, training, train_dataset=samples[HELD_OUT:], eval_dataset=samples[:HELD_OUT])

    peer = collabopt.Peer(args.initial_peers)
    if not args.initial_peers and trainer.is_world_process_zero():
        print(f"Others on this machine join with --initial-peers {peer.addresses[0]}", flush=True)
    collaborate(
        trainer,
        peer=peer,
        run_id="lora",
        target_batch_size=args.target_batch_size,
        min_peers=args.min_peers,
        max_rounds=args.rounds,
    )

    before = trainer.evaluate()["eval_loss"]
    trainer.train()
    after = trainer.evaluate()["eval_loss"]
    trainer.save_model()
    if trainer.is_world_process_zero():
        print(f"Held-out loss {before:.3f} -> {after:.3f}. The adapter is in {args.output}.")


if __name__ == "__main__":
    main()
