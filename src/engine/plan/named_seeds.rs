//! Turns seeds that a request gives by original id, or as its new rows, into node numbers.

use std::borrow::Cow;

use hopfeed_proto as proto;

use super::{links, require};
use crate::Graph;
use crate::catalog;
use crate::error::{Examples, Quoted, RequestError};

/// The request with `ids` in place of those.
pub fn with_numbers<'a>(
    graph: &Graph,
    request: &'a proto::SampleRequest,
) -> Result<Cow<'a, proto::SampleRequest>, RequestError> {
    let is_named = |of: &&proto::Seeds| {
        of.new || !of.original_ids.is_empty() || !of.original_target_ids.is_empty()
    };
    let Some(given) = request.seeds.as_ref().filter(is_named) else {
        return Ok(Cow::Borrowed(request));
    };
    require(
        given.ids.is_empty()
            && given.target_ids.is_empty()
            && (!given.new || given.original_ids.is_empty()),
        "seeds take only one of `ids`, `original_ids` and `new`",
    )?;
    let mut request = request.clone();
    let seeds = request.seeds.get_or_insert_default();
    let is_links = given.edge_type.is_some() || !given.edge_types.is_empty();
    if std::mem::take(&mut seeds.new) {
        require(
            !is_links && given.id_types.is_empty(),
            "`new` is for nodes of one type",
        )?;
        let (index, stored) = (
            catalog::node_type(graph, &given.node_type)?,
            graph.beneath.as_deref(),
        );
        let new = stored.unwrap_or(graph).node_types[index].count..graph.node_types[index].count;
        require(
            !new.is_empty(),
            "the seeds are the new rows of their type, and there are none",
        )?;
        seeds.ids = new.map(i64::from).collect();
        return Ok(Cow::Owned(request));
    }
    let types_at = |place: usize| {
        let name = given.id_types.get(place).or(given.edge_type.as_ref());
        match name.unwrap_or(&given.node_type) {
            name if is_links => links::ends_of(graph, name),
            name => catalog::node_type(graph, name).map(|index| [index; 2]),
        }
    };
    let mut unknown = Vec::new();
    let lists = [
        (&mut seeds.ids, &given.original_ids),
        (&mut seeds.target_ids, &given.original_target_ids),
    ];
    for (end, (numbers, ids)) in lists.into_iter().enumerate() {
        for (place, id) in ids.iter().enumerate() {
            match graph.node_types[types_at(place)?[end]]
                .original_ids
                .number(id)
            {
                Some(number) => numbers.push(number.into()),
                None => unknown.push(id),
            }
        }
    }
    if !unknown.is_empty() {
        let found = Examples::from_iter(unknown.iter().map(|id| Quoted::from(id.as_str())));
        return Err(RequestError::UnknownIds { found });
    }
    (seeds.original_ids, seeds.original_target_ids) = Default::default();
    Ok(Cow::Owned(request))
}
