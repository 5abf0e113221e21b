"""Each detector's loss and scores for a batch.

The models are PyGOD's own. Their `forward` makes results for all nodes of a batch, or all pairs,
so these call their layers, and finish only what the seeds need.
"""

from typing import Any

import torch
from pygod import detector
from torch import Tensor
from torch_geometric.nn import MLP

from .._base.errors import ArgumentError
from ._products import (
    ENTROPY_TO_ONE,
    ENTROPY_TO_ZERO,
    linked_entropies,
    mean_over_ends,
    squared_errors,
)
from ._served import Served

LossAndScores = tuple[Tensor, Tensor]


def _blended(x: Tensor, rebuilt: Tensor, structure_errors: Tensor, weight: float) -> Tensor:
    if not 0 <= weight <= 1:
        raise ArgumentError(f"weight is the share of the features, from 0 to 1, not {weight!r}")
    seeds = len(structure_errors)
    distances: Tensor = torch.linalg.vector_norm(x[:seeds] - rebuilt[:seeds], dim=1)
    return weight * distances + (1 - weight) * structure_errors.sqrt()


class DOMINANT(Served, detector.DOMINANT):  # type: ignore[misc]
    """`pygod.detector.DOMINANT` for a graph on a server."""

    _needs_seed_edges = True

    def _layers(self, x: Tensor, edge_index: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        emb = self.model.shared_encoder(x, edge_index)
        rebuilt = self.model.attr_decoder(emb, edge_index)
        return emb, rebuilt, self.model.struct_decoder.nn(emb, edge_index)

    def forward_model(self, data: Any) -> LossAndScores:
        self.model.emb, rebuilt, h = self._compiled(self._layers)(data.x, data.edge_index)
        errors = squared_errors(h, data.batch_size, data.seed_edge_index, self.sigmoid_s)
        scores = _blended(data.x, rebuilt, errors, self.weight)
        return scores.mean(), scores.detach().cpu()


class GAE(Served, detector.GAE):  # type: ignore[misc]
    """`pygod.detector.GAE` for a graph on a server."""

    @property
    def _needs_seed_edges(self) -> bool:
        return bool(self.recon_s)

    def _layers(self, x: Tensor, edge_index: Tensor) -> tuple[Tensor, Tensor]:
        edges = None if self.backbone is MLP else edge_index
        emb = self.model.encoder(x, edges)
        return emb, self.model.decoder.nn(emb, edges)

    def forward_model(self, data: Any) -> Any:
        if not self.recon_s:
            return super().forward_model(data)
        self.model.emb, h = self._compiled(self._layers)(data.x, data.edge_index)
        scores = squared_errors(h, data.batch_size, data.seed_edge_index, self.sigmoid_s) / len(h)
        return scores.mean(), scores.detach().cpu()


class OCGNN(Served, detector.OCGNN):  # type: ignore[misc]
    """`pygod.detector.OCGNN` for a graph on a server."""


class CoLA(Served, detector.CoLA):  # type: ignore[misc]
    """`pygod.detector.CoLA` for a graph on a server."""

    def forward_model(self, data: Any) -> LossAndScores:
        x, seeds = data.x, data.batch_size
        self.model.emb = emb = self._compiled(self.model.encoder)(x, data.edge_index)
        strangers = torch.randperm(len(x))[:seeds].to(x.device)
        logits = torch.stack(
            [self.model.discriminator(rows, emb[:seeds]) for rows in (x[:seeds], x[strangers])]
        ).squeeze(2)
        is_own = logits.new_tensor([[1], [0]]).expand_as(logits)
        return self.model.loss_func(logits, is_own), (logits[1] - logits[0]).detach().cpu()


class GAAN(Served, detector.GAAN):  # type: ignore[misc]
    """`pygod.detector.GAAN` for a graph on a server."""

    _needs_seed_edges = True

    def _cells(self, seeds: float, nodes: float) -> float:
        return nodes * nodes

    def forward_model(self, data: Any) -> LossAndScores:
        x, edge_index = data.x, data.edge_index
        noise = torch.randn(len(x), self.noise_dim).to(x.device)
        # Compiled apart, because each has a backward pass of its own.
        generate, encode = map(self._compiled, (self.model.generator, self.model.discriminator))
        # As in PyGOD, the generator takes a step with every batch, also one that is only scored.
        with torch.enable_grad():
            forged = generate(noise)
            real, fake = encode(x), encode(forged)
            generator_loss = mean_over_ends(fake, edge_index, ENTROPY_TO_ONE)
            self.opt_in.zero_grad()
            torch.autograd.backward(generator_loss)
        self.opt_in.step()
        self.epoch_loss_in += generator_loss.item() * data.batch_size
        self.model.emb = real
        doubted = mean_over_ends(real, edge_index, ENTROPY_TO_ONE)
        believed = mean_over_ends(fake.detach(), edge_index, ENTROPY_TO_ZERO)
        errors = linked_entropies(real.detach(), data.batch_size, data.seed_edge_index)
        scores = _blended(x, forged.detach(), errors, self.weight)
        return (doubted + believed) / 2, scores.cpu()
