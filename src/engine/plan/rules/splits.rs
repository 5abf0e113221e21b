//! Which splits of the edges carry messages for a list of links, as in PyG's `RandomLinkSplit`.

use std::collections::BTreeMap;
use std::sync::Arc;

use hopfeed_proto::{self as proto, Splits};
use hopfeed_store::NEVER;
use hopfeed_store::{Column, EdgeType};

use super::Rules;
use crate::Graph;
use crate::error::RequestError;
use crate::index::{IndexError, Mask};
use crate::pipeline::PipelineError;
use crate::plan::resolver::Resolver;
use crate::sample::{EdgeConfig, LinkList, SeedList, StoredLinks};

/// This many links, evenly spaced, stand for their list.
const LINKS_LOOKED_AT: u64 = 4096;

/// A set of splits has one bit for each.
const TRAIN: u8 = 1;
const VAL: u8 = 2;
const TEST: u8 = 4;
/// What links may see if they are within these splits. The first that fits holds.
const SEEN_FROM: [(u8, Splits); 5] = [
    (TRAIN, Splits::Train),
    (VAL, Splits::Train),
    (TEST, Splits::TrainAndVal),
    (VAL | TEST, Splits::Train),
    (TRAIN | VAL, Splits::TrainAndVal),
];

/// The columns of an edge type that mark its splits, each with its split.
pub(super) struct SplitColumns<T>(Vec<(u8, T)>);

fn split_named(column: &str) -> Option<u8> {
    let name = column.strip_suffix("_mask")?;
    match (name.strip_prefix("edge_").or(name.strip_suffix("_edge"))).unwrap_or(name) {
        "train" => Some(TRAIN),
        "val" | "valid" => Some(VAL),
        "test" => Some(TEST),
        _ => None,
    }
}

impl<'a> SplitColumns<&'a str> {
    /// `None` if the type has no splits.
    pub fn of(edges: &'a EdgeType, rule: &'a proto::EdgeRule) -> Option<Self> {
        let stored = (edges.columns.iter())
            .filter(|column| column.is_scalar() && column.dtype.size() == 1)
            .map(|column| (&column.name, &column.name));
        let by_name: BTreeMap<_, _> = (stored.chain(&rule.split_columns))
            .filter_map(|(name, column)| Some((name, (split_named(name)?, column.as_str()))))
            .collect();
        (!by_name.is_empty()).then(|| Self(by_name.into_values().collect()))
    }

    pub fn resolve(
        &self,
        resolver: &mut Resolver,
        edge_type: usize,
    ) -> Result<SplitColumns<Arc<Column>>, RequestError> {
        let columns = self.0.iter().map(|&(split, name)| {
            let column = resolver.scalar(resolver.edges(edge_type), name, "splits")?;
            let column = column.filter(|column| column.rows.row_bytes() == 1);
            let problem = || RequestError::invalid("`split_columns` names boolean columns");
            Ok((split, column.ok_or_else(problem)?))
        });
        columns.collect::<Result<_, _>>().map(SplitColumns)
    }
}

impl SplitColumns<Arc<Column>> {
    fn among(&self, splits: u8) -> Vec<Arc<Column>> {
        let chosen = self.0.iter().filter(|(split, _)| split & splits != 0);
        chosen.map(|(_, column)| column.clone()).collect()
    }

    /// Without a train split, all edges that are not held out are training edges.
    pub fn mask(&self, splits: Splits) -> Mask {
        let shown = match splits {
            Splits::TrainAndVal => TRAIN | VAL,
            _ => TRAIN,
        };
        Mask {
            any_of: match self.among(TRAIN).is_empty() {
                true => Vec::new(),
                false => self.among(shown),
            },
            none_of: self.among(!shown),
        }
    }

    /// For each link that is looked at, the splits that it is in.
    fn of_stored(&self, graph: &Graph, list: &dyn StoredLinks) -> Result<Vec<u8>, IndexError> {
        let positions = list.positions(&Vec::from_iter(evenly(list.count())))?;
        let mut found = vec![0; positions.len()];
        for (split, column) in &self.0 {
            for (splits, flag) in found
                .iter_mut()
                .zip(graph.source.numbers(column, &positions)?)
            {
                *splits |= split * u8::from(flag.float() != 0.0);
            }
        }
        let of_the_rest = match self.among(TRAIN).is_empty() {
            true => TRAIN,
            false => TEST,
        };
        let settled = |splits: u8| match splits {
            0 => of_the_rest,
            TRAIN => TRAIN,
            held_out => held_out & !TRAIN,
        };
        Ok(found.into_iter().map(settled).collect())
    }

    /// The same for pairs of nodes, which have the splits of all edges between them, or none.
    fn of_pairs(
        &self,
        resolver: &Resolver,
        edges: &EdgeType,
        links: &[(u32, u32)],
    ) -> Result<Vec<u8>, RequestError> {
        let indexes = resolver.state.indexes;
        let are_edges = |mask: Option<Mask>| {
            let config = EdgeConfig {
                held_out: mask.map(|mask| indexes.masked(edges, &mask)).transpose()?,
                by_source: Some(indexes.by_source(edges)?),
                ..EdgeConfig::default()
            };
            let found = config.are_eligible(&*resolver.graph.source, edges, links, &NEVER);
            Ok::<_, RequestError>(found.map_err(PipelineError::from)?)
        };
        let mut masks = vec![(TRAIN, self.mask(Splits::Train))];
        for split in [VAL, TEST] {
            let (any_of, none_of) = (self.among(split), Vec::new());
            masks.extend((!any_of.is_empty()).then_some((split, Mask { any_of, none_of })));
        }
        let mut found = vec![0; links.len()];
        for (split, mask) in masks {
            for (splits, is_in) in found.iter_mut().zip(are_edges(Some(mask))?) {
                *splits |= split * u8::from(is_in);
            }
        }
        for (splits, is_edge) in found.iter_mut().zip(are_edges(None)?) {
            *splits |= TEST * u8::from(is_edge && *splits == 0);
        }
        Ok(found)
    }
}

/// The ends of the links that are looked at.
fn ends_looked_at(
    graph: &Graph,
    edges: &EdgeType,
    list: &LinkList,
    wanted: Splits,
) -> Result<Vec<(u32, u32)>, IndexError> {
    Ok(match list {
        LinkList::Stored(_, list) => {
            let positions = list.positions(&Vec::from_iter(evenly(list.count())))?;
            graph.source.ends(edges, &positions)?
        }
        LinkList::Listed(list) if wanted == Splits::ByEachLink => list.to_vec(),
        LinkList::Listed(list) => {
            Vec::from_iter(evenly(list.len() as u64).map(|at| list[at as usize]))
        }
    })
}

fn evenly(count: u64) -> impl Iterator<Item = u64> {
    let taken = count.min(LINKS_LOOKED_AT);
    (0..taken).map(move |index| (u128::from(index) * u128::from(count) / u128::from(taken)) as u64)
}

/// Pairs that are no edges are negatives, and so up to this many others are edges only by chance.
fn edges_by_chance(negatives: usize, density: f64) -> f64 {
    match negatives {
        0 => 0.0,
        _ => 3.0 + 2.0 * negatives as f64 * density / (1.0 - density.min(0.5)),
    }
}

/// `links` has the splits of each link. `density` is the share of all pairs that are edges.
fn seen_from(links: &[u8], density: f64) -> Splits {
    let count = |splits: u8| links.iter().filter(|&&of| of & splits != 0).count();
    let edges = count(TRAIN | VAL | TEST);
    let by_chance = edges_by_chance(links.len() - edges, density);
    let fits = |&(splits, _): &(u8, Splits)| {
        let (inside, outside) = (count(splits), edges - count(splits));
        outside < inside && outside as f64 <= by_chance
    };
    // A list with negatives is there to be scored, also where many of them are hard ones.
    let otherwise = match (edges < links.len(), count(VAL) > 0) {
        (false, _) => Splits::All,
        (true, true) => Splits::Train,
        (true, false) => Splits::TrainAndVal,
    };
    (SEEN_FROM.into_iter().find(fits)).map_or(otherwise, |(_, seen)| seen)
}

/// A batch has one set of edges, so such links would narrow what the others see.
fn mixed_splits() -> RequestError {
    RequestError::invalid(
        "some of these links are validation edges, which see only training edges, and each link's \
         subgraph must not depend on the others; sample those in a call of their own, or say which \
         edges carry messages with `edge_mask`",
    )
}

impl Rules<'_> {
    fn judges_links_alone(&self) -> bool {
        self.request.independent && self.request.splits() == Splits::ByEachLink
    }

    /// The splits whose edges carry messages. It never leaves the choice to the links.
    pub fn splits(
        &self,
        resolver: &mut Resolver,
        seeds: &SeedList,
    ) -> Result<Splits, RequestError> {
        let (wanted, given) = (self.request.splits(), self.request.seeds.as_ref());
        let (Splits::ByLinks | Splits::ByEachLink, SeedList::Links(links), Some(given)) =
            (wanted, seeds, given)
        else {
            return Ok(match wanted {
                Splits::ByLinks | Splits::ByEachLink => Splits::All,
                stated => stated,
            });
        };
        if wanted == Splits::ByEachLink && seeds.stored_links().is_some() {
            return Err(RequestError::invalid(
                "`BY_EACH_LINK` is for links that are given as pairs",
            ));
        }
        // Links of several types see only what those of each type may.
        let (mut seen, mut some_see_more) = (Splits::All, false);
        for (place, of) in (0..).zip(&links.types) {
            let has_links = links.types.len() > 1 && links.type_of.contains(&place);
            let Some(edge_type) = &of.stored else {
                self.check_unstored_splits(of)?;
                some_see_more |= has_links;
                continue;
            };
            let part = match &links.list {
                LinkList::Listed(all) if links.types.len() > 1 => {
                    let own = all.iter().zip(&links.type_of).filter(|of| *of.1 == place);
                    Some(LinkList::Listed(own.map(|of| *of.0).collect()))
                }
                _ => None,
            };
            let list = part.as_ref().unwrap_or(&links.list);
            let own = self.seen_by(resolver, given, (edge_type, list))?;
            some_see_more |= has_links && own != Splits::Train;
            seen = seen.min(own);
        }
        if self.judges_links_alone() && seen == Splits::Train && some_see_more {
            return Err(mixed_splits());
        }
        Ok(seen)
    }

    /// What the links of one stored type may see.
    fn seen_by(
        &self,
        resolver: &mut Resolver,
        given: &proto::Seeds,
        (edge_type, list): (&usize, &LinkList),
    ) -> Result<Splits, RequestError> {
        let wanted = self.request.splits();
        // The links of a reverse relation without splits are in those of the type that it reverses.
        let mut holders = std::iter::once(edge_type).chain(self.reverses.paired(*edge_type));
        let with_splits = |&holder: &usize| {
            let edges = &self.graph.edge_types[holder];
            Some((holder, edges, SplitColumns::of(edges, self.given[holder])?))
        };
        let Some((holder, edges, names)) = holders.find_map(with_splits) else {
            return Ok(Splits::All);
        };
        if given.all || self.default_splits()?.iter().all(Option::is_none) {
            return Ok(Splits::All);
        }
        let own_name = given.split.strip_prefix(&format!("{}/", edges.name));
        let is_list = |(_, name): &&(u8, &str)| *name == own_name.unwrap_or(&given.split);
        if let Some(&(split, _)) = names.0.iter().find(is_list) {
            return Ok(seen_from(&[split], 0.0));
        }
        let columns = names.resolve(resolver, holder)?;
        let mut ends = Vec::new();
        let links = match list {
            LinkList::Stored(_, list) if holder == *edge_type => {
                columns.of_stored(resolver.graph, &**list)?
            }
            _ => {
                let own = &self.graph.edge_types[*edge_type];
                ends = ends_looked_at(resolver.graph, own, list, wanted)?;
                if holder != *edge_type {
                    ends.iter_mut().for_each(|link| *link = (link.1, link.0));
                }
                columns.of_pairs(resolver, edges, &ends)?
            }
        };
        // A pair that is no edge may be a validation link that was written from target to source.
        let negatives = ends.iter().zip(&links).filter(|(_, of)| **of == 0);
        let flipped = Vec::from_iter(negatives.map(|(link, _)| (link.1, link.0)));
        let flipped_of_val = |resolver: &Resolver| -> Result<usize, RequestError> {
            if flipped.is_empty()
                || edges.undirected
                || !self.masked_reverses(holder)?.contains(&holder)
            {
                return Ok(0);
            }
            let splits = columns.of_pairs(resolver, edges, &flipped)?;
            Ok(splits.iter().filter(|&of| of & VAL != 0).count())
        };
        if self.judges_links_alone() {
            let of_val = links.iter().filter(|&&of| of & (VAL | TEST) == VAL).count();
            return match of_val + flipped_of_val(resolver)? {
                0 => Ok(Splits::TrainAndVal),
                all if all == links.len() => Ok(Splits::Train),
                _ => Err(mixed_splits()),
            };
        }
        let count = |node_type: usize| f64::from(self.graph.node_types[node_type].count);
        let pairs = count(edges.source) * count(edges.target);
        let density = edges.adjacency.num_edges() as f64 / pairs;
        let by_each = wanted == Splits::ByEachLink;
        let hides = |split| by_each && links.iter().any(|of| of & split != 0);
        // Test links may have parallel edges in val, which are their past.
        let are_of_test = links.iter().all(|&of| of == 0 || of & TEST != 0);
        let seen = match seen_from(&links, density) {
            _ if hides(VAL) && !are_of_test => Splits::Train,
            Splits::All if hides(TEST) => Splits::TrainAndVal,
            seen => seen,
        };
        if seen == Splits::Train {
            return Ok(seen);
        }
        let of_val = flipped_of_val(resolver)?;
        let harmless = match by_each {
            true => 0.0,
            false => edges_by_chance(flipped.len(), density).min(links.len() as f64 / 2.0),
        };
        Ok(if of_val as f64 > harmless {
            Splits::Train
        } else {
            seen
        })
    }
}
