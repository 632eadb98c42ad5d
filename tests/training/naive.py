"""The losses as the equations state them: one example at a time, dense masks, logits everywhere."""

from itertools import pairwise

import torch
from torch.nn.functional import cross_entropy

from latentgrm.latent import gumbel_noise


def embed(model, token_ids):
    return model.get_input_embeddings().weight[torch.as_tensor(token_ids, dtype=torch.long)]


def slot_logits(autoencoder, example):
    """prompt, chunk 1, C, ..., chunk N, C: causal, except that each C is seen only by itself."""
    encoder = autoencoder.encoder
    pieces, slots = [embed(encoder, example.prompt_ids)], []
    for start, end in pairwise([0, *example.boundaries]):
        pieces += [embed(encoder, example.trace_ids[start:end]), autoencoder.slot[None]]
        slots.append(sum(map(len, pieces)) - 1)
    inputs = torch.cat(pieces)
    visible = torch.ones(len(inputs), len(inputs), dtype=torch.bool).tril()
    visible[:, slots] = False
    visible[slots, slots] = True
    hidden = encoder.get_decoder()(inputs_embeds=inputs[None], attention_mask=visible[None, None])[0][0]
    return hidden[slots] @ autoencoder.decoder.get_output_embeddings().weight.detach().T


def anchor_loss(autoencoder, example):
    log_probs = slot_logits(autoencoder, example).log_softmax(-1)
    chunks = [example.trace_ids[start:end] for start, end in pairwise([0, *example.boundaries])]
    return torch.stack([-log_probs[slot, chunk].mean() for slot, chunk in enumerate(chunks)]).mean()


def answer(example, settings, eos_id):
    return [*settings.closing_ids, settings.label_ids[example.winner], eos_id]


def reconstruction_loss(autoencoder, example, frontier, eos_id):
    decoder, settings = autoencoder.decoder, autoencoder.settings
    logits = slot_logits(autoencoder, example).clone()
    logits[:, settings.end_id] = -torch.inf
    top = logits.topk(settings.top_k)
    latents = torch.einsum("nk,nkh->nh", top.values.softmax(-1), embed(decoder, top.indices).detach())
    rest = example.trace_ids[example.boundaries[frontier - 1] :] + answer(example, settings, eos_id)
    inputs = torch.cat([embed(decoder, example.prompt_ids), latents[:frontier], embed(decoder, rest)])
    return cross_entropy(
        decoder(inputs_embeds=inputs[None]).logits[0, -len(rest) - 1 : -1], torch.tensor(rest)
    )


def stage2_losses(model, settings, example, key, readout_steps, eos_id):
    """KL, the answer's cross-entropy, and that of the label after each early read-out."""
    token_ids, count = example.latents.token_ids, len(example.latents)
    noise = gumbel_noise(torch.full((count,), key), torch.arange(count), token_ids)
    weights = (torch.log(example.latents.weights + 1e-10) + settings.noise_scale * noise).softmax(-1)
    latents = torch.einsum("nk,nkh->nh", weights, embed(model, token_ids))
    prompt, ending = embed(model, example.prompt_ids), answer(example, settings, eos_id)

    def logits(*pieces):
        return model(inputs_embeds=torch.cat([prompt, *pieces])[None]).logits[0, len(prompt) - 1 :]

    predicted = logits(latents, embed(model, ending))
    log_probs = predicted[:count].log_softmax(-1).gather(1, token_ids)
    kl = (weights * (weights.log() - log_probs)).sum(-1).mean()
    label = torch.tensor(settings.label_ids[example.winner])
    readouts = [
        cross_entropy(logits(latents[:steps], embed(model, settings.closing_ids))[-1], label)
        for steps in readout_steps
    ]
    return kl, cross_entropy(predicted[count:-1], torch.tensor(ending)), readouts
