//! The edges that masks and splits hold out, with their reverses.

use std::collections::BTreeSet;
use std::sync::Arc;

use hopfeed_proto as proto;

use super::Rules;
use super::splits::SplitColumns;
use crate::catalog;
use crate::error::RequestError;
use crate::index::{HeldOut, Mask};
use crate::plan::resolver::Resolver;

impl Rules<'_> {
    /// By edge type.
    pub fn held_out(
        &self,
        resolver: &mut Resolver,
        splits: proto::Splits,
    ) -> Result<Vec<Option<Arc<HeldOut>>>, RequestError> {
        let types = &self.graph.edge_types;
        let masks = self.masks(resolver, splits)?;
        // By edge type, the types whose masks hold out reverses in it.
        let mut reached_by = vec![BTreeSet::new(); types.len()];
        for (edge_type, rule) in self.given.iter().enumerate() {
            if masks[edge_type].is_some() {
                for reverse in self.masked_reverses(edge_type)? {
                    if self.is_read[reverse] || reverse == edge_type {
                        reached_by[reverse].insert(edge_type);
                    }
                }
            }
            for name in &rule.mask_reverses_of {
                let other = catalog::edge_type(self.graph, name)?;
                self.reverses.require_opposed(edge_type, other)?;
                reached_by[edge_type].insert(other);
            }
        }
        let indexes = resolver.state.indexes;
        // What a type's mask holds out of the type itself.
        let within = |edge_type: usize| {
            let (edges, Some(mask)) = (&types[edge_type], &masks[edge_type]) else {
                return Ok(None);
            };
            let masked = indexes.masked(edges, mask)?;
            match reached_by[edge_type].contains(&edge_type) {
                true => (indexes.with_reverses(
                    resolver.graph,
                    (edges, Some(&masked)),
                    (edges, &masked),
                ))
                .map(Some),
                false => Ok(Some(masked)),
            }
        };
        let of_type = |edge_type: usize| {
            if self.given[edge_type].ignored && !self.is_read[edge_type] {
                return Ok(None);
            }
            let mut held_out = within(edge_type)?;
            for &other in reached_by[edge_type].iter().filter(|&&at| at != edge_type) {
                if let Some(theirs) = within(other)? {
                    let own = (&types[edge_type], held_out.as_deref());
                    held_out = Some(indexes.with_reverses(
                        resolver.graph,
                        own,
                        (&types[other], &theirs),
                    )?);
                }
            }
            Ok(held_out)
        };
        (0..types.len()).map(of_type).collect()
    }

    fn is_stated(&self, edge_type: usize) -> bool {
        !self.given[edge_type].mask.is_empty() || self.given[edge_type].unmasked
    }

    /// The types in which this one's mask holds out reverses.
    pub(super) fn masked_reverses(&self, edge_type: usize) -> Result<Vec<usize>, RequestError> {
        if self.request.mask_reverses == Some(false) {
            return Ok(Vec::new());
        }
        let is_unguarded = |other: usize| {
            let has_splits = || SplitColumns::of(&self.graph.edge_types[other], self.given[other]);
            let goes_by_splits = !self.is_stated(edge_type) && has_splits().is_some();
            self.is_read[other] && !self.is_stated(other) && !goes_by_splits
        };
        (self.reverses).of(edge_type, "holding edges out", |other| {
            !self.given[edge_type].unmasked && is_unguarded(other)
        })
    }

    /// By edge type: its splits, unless the request has a word on its mask or on its reverse's.
    pub(super) fn default_splits(&self) -> Result<Vec<Option<SplitColumns<&str>>>, RequestError> {
        let types = self.graph.edge_types.iter().zip(&self.given);
        let mut splits = Vec::from_iter(types.map(|(edges, rule)| SplitColumns::of(edges, rule)));
        for stated in (0..splits.len()).filter(|&at| self.is_stated(at)) {
            for edge_type in self.masked_reverses(stated)?.into_iter().chain([stated]) {
                splits[edge_type] = None;
            }
        }
        Ok(splits)
    }

    /// By edge type.
    fn masks(
        &self,
        resolver: &mut Resolver,
        splits: proto::Splits,
    ) -> Result<Vec<Option<Mask>>, RequestError> {
        let stated = (self.given.iter().enumerate())
            .map(|(at, rule)| Ok(resolver.mask(resolver.edges(at), &rule.mask)?.map(Mask::of)));
        let mut masks = stated.collect::<Result<Vec<_>, RequestError>>()?;
        if splits == proto::Splits::All {
            return Ok(masks);
        }
        for (edge_type, columns) in self.default_splits()?.into_iter().enumerate() {
            let Some(columns) = columns else { continue };
            let reverses = self.masked_reverses(edge_type)?;
            if (reverses.iter().chain([&edge_type])).any(|&at| self.is_read[at]) {
                masks[edge_type] = Some(columns.resolve(resolver, edge_type)?.mask(splits));
            }
        }
        Ok(masks)
    }
}
