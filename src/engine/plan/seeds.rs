//! Plans a request's seeds: their list, order, batch and times.

use std::sync::Arc;

use hopfeed_proto as proto;

use super::links::{self, is_stored};
use super::resolver::{Resolver, number};
use super::rules::Rules;
use super::{at_most, node_numbers, parts, require};
use crate::Graph;
use crate::catalog::{self, Columns};
use crate::error::{Examples, RequestError};
use crate::index::Owner;
use crate::pipeline::{Output, RowsOf, SeedOwner, Sent};
use crate::sample::drawn::{EdgeSources, Uniform, by_degrees};
use crate::sample::{
    Cut, Epoch, MAX_SEEDS, NodeList, Order, SeedList, SeedTimes, Seeds, WeightedList,
};

const NO_COLUMNS: &str = "given links and seeds of several types have no column in common";

/// Also returns the tensors that are about the seeds.
pub(super) fn plan(
    resolver: &mut Resolver,
    request: &proto::SampleRequest,
    rules: &Rules,
) -> Result<(Seeds, Vec<Output>), RequestError> {
    let given = (request.seeds.as_ref())
        .ok_or_else(|| RequestError::invalid("a sample request needs `seeds`"))?;
    let ways = [!given.ids.is_empty(), !given.split.is_empty(), given.all];
    require(
        ways.iter().filter(|&&is_used| is_used).count() <= 1,
        "seeds take only one of `ids`, `split` and `all`",
    )?;
    let lists = [
        !given.node_types.is_empty(),
        given.parts.is_some(),
        given.drawn.is_some(),
        !given.list_edge_type.is_empty(),
    ];
    let is_timed = request.time.as_ref().is_some_and(|time| time.at.is_empty());
    let is_of_links = given.edge_type.is_some() || !given.edge_types.is_empty();
    require(
        match lists {
            [false, false, false, false] => true,
            [true, false, false, false] | [false, true, false, false] => {
                given.all && !is_of_links && !is_timed && given.node_type.is_empty()
            }
            [false, false, true, false] => given.all && !is_of_links && given.weight.is_empty(),
            [false, false, false, true] => given.all && given.edge_type.is_some(),
            _ => false,
        },
        "`node_types`, `parts`, `drawn` and `list_edge_type` each need `all`, and take the place of other lists",
    )?;
    let negatives = request.negatives.as_ref();
    let list = if is_of_links {
        SeedList::Links(links::plan(resolver, rules, given, negatives)?)
    } else {
        let is_of_nodes = given.target_ids.is_empty() && negatives.is_none();
        require(is_of_nodes, "`target_ids` and `negatives` need `edge_type`")?;
        nodes(resolver, given)?
    };
    let list_length = match &list {
        SeedList::Nodes(node_type, NodeList::All) => resolver.nodes(*node_type).num_ids(),
        SeedList::AllOf(types) => types.iter().map(|of| u64::from(of.1)).sum(),
        SeedList::Parts(parts) => parts.count(),
        SeedList::Nodes(_, NodeList::Split(column)) => column.split().map_or(0, <[_]>::len) as u64,
        _ => (list.stored_links()).map_or(given.ids.len() as u64, |(_, links)| links.count()),
    };
    let epoch = Epoch {
        list_length,
        order: order(resolver, given, &list, list_length)?,
        seed: request.seed,
        number: request.epoch,
        cut: cut(given, list_length)?,
    };
    let size = |index| (epoch.places(index)).map(|places| places.end - places.start);
    let largest = size(0).unwrap_or(0);
    require(
        largest == 0 || epoch.num_places() > 0,
        "there are no seeds, so `places` must be empty",
    )?;
    let roots = list.num_roots(largest);
    at_most("seeds", roots, MAX_SEEDS, "use a smaller batch_size")?;
    if let SeedList::Parts(_) = list {
        let remedy = "lower batch_size, raise num_parts, or raise the server's --max-batch-nodes";
        at_most(
            "nodes in a batch of the largest parts",
            roots,
            resolver.state.settings.max_batch_nodes,
            remedy,
        )?;
    }

    let batch = (is_timed, size(request.batch_index));
    let times = times(resolver, rules, given, &list, batch)?;
    let outputs = outputs(resolver, given, &list)?;
    Ok((Seeds { list, times, epoch }, outputs))
}

fn nodes(resolver: &mut Resolver, given: &proto::Seeds) -> Result<SeedList, RequestError> {
    let graph = resolver.graph;
    if let Some(wanted) = &given.parts {
        return parts::plan(resolver, wanted).map(SeedList::Parts);
    }
    if !given.node_types.is_empty() {
        let mut types = Vec::<(usize, u32)>::new();
        for name in &given.node_types {
            let node_type = catalog::node_type(graph, name)?;
            require(
                types.iter().all(|of| of.0 != node_type),
                "`node_types` has a type twice",
            )?;
            types.push((node_type, graph.node_types[node_type].count));
        }
        return Ok(SeedList::AllOf(types));
    }
    if !given.id_types.is_empty() {
        require(
            given.id_types.len() == given.ids.len() && given.node_type.is_empty(),
            "`id_types` takes the place of `node_type`, and has one for each of `ids`",
        )?;
        let typed = given.id_types.iter().zip(&given.ids).map(|(name, &id)| {
            let node_type = catalog::node_type(graph, name)?;
            Ok((node_type, numbers(graph, node_type, &[id])?[0]))
        });
        return typed.collect::<Result<_, _>>().map(SeedList::MixedNodes);
    }
    let node_type = catalog::node_type(graph, &given.node_type)?;
    let list = if given.all {
        NodeList::All
    } else if given.split.is_empty() {
        NodeList::Listed(numbers(graph, node_type, &given.ids)?)
    } else {
        let mut splits = Columns::splits(graph);
        splits.all.retain(|owned| owned.owner == node_type);
        let split = splits.only(&given.split)?;
        resolver.used.push(split.full_name());
        NodeList::Split(split.column.clone())
    };
    Ok(SeedList::Nodes(node_type, list))
}

fn numbers(graph: &Graph, node_type: usize, ids: &[i64]) -> Result<Vec<u32>, RequestError> {
    node_numbers("seeds", ids, graph.node_types[node_type].count)
}

fn order(
    resolver: &mut Resolver,
    given: &proto::Seeds,
    list: &SeedList,
    list_length: u64,
) -> Result<Order, RequestError> {
    let draws = Some(given.num_draws).filter(|&draws| draws > 0);
    if let (Some(wanted), &SeedList::Nodes(node_type, _)) = (&given.drawn, list) {
        return Ok(Order::Weighted(
            drawn(resolver, wanted, node_type)?,
            draws.unwrap_or(list_length),
        ));
    }
    if given.weight.is_empty() {
        require(
            given.num_draws == 0,
            "`num_draws` needs `weight` or `drawn`",
        )?;
        return Ok(match given.shuffle {
            true => Order::Shuffled,
            false => Order::AsListed,
        });
    }
    require(is_stored(given), "`weight` needs `split` or `all`")?;
    let owner = owner(resolver, list)?;
    let weights =
        (resolver.scalar_in_place(owner, &given.weight, "weights")?).expect("it has a name");
    let (source, indexes) = (&*resolver.graph.source, resolver.state.indexes);
    let sums: Arc<dyn WeightedList> = match (list, list.stored_links()) {
        (_, Some((_, links))) => links.by_weight((source, indexes), &weights)?,
        (SeedList::Nodes(_, NodeList::Split(split)), _) => {
            indexes.node_sums(source, &weights, Some(split))?
        }
        _ => indexes.node_sums(source, &weights, None)?,
    };
    Ok(Order::Weighted(sums, draws.unwrap_or(list_length)))
}

fn drawn(
    resolver: &Resolver,
    wanted: &proto::Drawn,
    node_type: usize,
) -> Result<Arc<dyn WeightedList>, RequestError> {
    const NO_EDGES: &str = "seeds cannot be drawn by edges where there are none";
    let (graph, count) = (resolver.graph, resolver.nodes(node_type).num_ids());
    require(count > 0, "seeds cannot be drawn where there are no nodes")?;
    if !wanted.sources_of.is_empty() {
        let edge_type = catalog::edge_type(graph, &wanted.sources_of)?;
        let edges = &graph.edge_types[edge_type];
        let fits = edges.source == node_type && wanted.by_degrees.is_empty();
        require(
            fits,
            "`sources_of` is a type from the seeds' type, without `by_degrees`",
        )?;
        require(edges.adjacency.num_edges() > 0, NO_EDGES)?;
        return Ok(Arc::new(EdgeSources(graph.clone(), edge_type)));
    }
    let types = (wanted.by_degrees.iter())
        .map(|name| Ok(&graph.edge_types[catalog::edge_type(graph, name)?]));
    let types = types.collect::<Result<Vec<_>, RequestError>>()?;
    if types.is_empty() {
        return Ok(Arc::new(Uniform(count)));
    }
    let fits = types.len() <= 8 && types.iter().all(|edges| edges.target == node_type);
    require(
        fits,
        "`by_degrees` has at most 8 types, which lead to the seeds' type",
    )?;
    let sums = by_degrees(graph, resolver.state.indexes, &types)?;
    require(
        sums.total(count) > 0.0,
        "seeds cannot be drawn by degrees where every node lacks in-edges or out-edges",
    )?;
    Ok(sums)
}

/// The type whose columns have a row for each seed.
fn owner<'a>(resolver: &Resolver<'a>, list: &SeedList) -> Result<Owner<'a>, RequestError> {
    match (list, list.stored_links()) {
        (SeedList::Nodes(node_type, _), _) => Ok(resolver.nodes(*node_type)),
        (_, Some((edge_type, _))) => Ok(resolver.edges(edge_type)),
        _ => Err(RequestError::invalid(NO_COLUMNS)),
    }
}

fn cut(given: &proto::Seeds, list_length: u64) -> Result<Cut, RequestError> {
    if let Some(positions) = &given.positions {
        let found: Examples = (positions.values.iter().filter(|&&at| at >= list_length)).collect();
        return match found.is_empty() {
            true => Ok(Cut::Positions(positions.values.clone())),
            false => Err(RequestError::OutOfRange {
                what: "positions",
                found,
                range: format!("the list has {list_length} seeds"),
            }),
        };
    }
    if let Some(proto::Range { start, stop }) = given.places {
        require(start <= stop, "`places` must ascend")?;
        return Ok(Cut::Places(start..stop));
    }
    Ok(match given.batch_size {
        0 => Cut::Whole,
        size => Cut::Slices {
            size,
            drop_last: given.drop_last,
        },
    })
}

/// `batch_size` is `None` past the last batch.
fn times(
    resolver: &mut Resolver,
    rules: &Rules,
    given: &proto::Seeds,
    list: &SeedList,
    (is_timed, batch_size): (bool, Option<u64>),
) -> Result<SeedTimes, RequestError> {
    let (has_column, has_times) = (!given.time_column.is_empty(), !given.times.is_empty());
    require(!(has_column && has_times), "give `times` or `time_column`")?;
    if !is_timed {
        require(
            !has_column && !has_times,
            "the seeds' times need `time`, without `at`",
        )?;
        return Ok(SeedTimes::None);
    }
    let name = match *list {
        SeedList::Nodes(node_type, _) if !has_column && !has_times => rules.node_time(node_type),
        _ => &given.time_column,
    };
    if !name.is_empty() {
        let column = resolver.times_in_place(owner(resolver, list)?, name)?;
        return Ok(column.map_or(SeedTimes::None, SeedTimes::Column));
    }
    let times = given.times.iter().map(|time| number("times", time));
    let times: Vec<_> = times.collect::<Result<_, _>>()?;
    let (count, problem) = (
        times.len(),
        "`time` needs `time_column`, or one of `times` for each seed",
    );
    match is_stored(given) {
        true => require(batch_size.is_none_or(|size| size == count as u64), problem)
            .map(|()| SeedTimes::OfBatch(times)),
        false => require(count == given.ids.len(), problem).map(|()| SeedTimes::OfList(times)),
    }
}

fn outputs(
    resolver: &mut Resolver,
    given: &proto::Seeds,
    list: &SeedList,
) -> Result<Vec<Output>, RequestError> {
    let mut outputs = Vec::new();
    require(
        is_stored(given) || !given.send_positions,
        "`send_positions` needs `split` or `all`",
    )?;
    let of_seeds = match *list {
        SeedList::Nodes(node_type, _) => SeedOwner::Nodes(node_type),
        SeedList::Links(ref links) => {
            let types = links.types.iter().enumerate();
            outputs.extend(types.map(|(place, of)| Output::LinkRows(place, of.name.clone())));
            let Some((edge_type, _)) = list.stored_links() else {
                require(given.columns.is_empty(), NO_COLUMNS)?;
                return Ok(outputs);
            };
            outputs.push(Output::LinkIds(edge_type));
            SeedOwner::Links(edge_type)
        }
        SeedList::MixedNodes(_) | SeedList::AllOf(_) | SeedList::Parts(_) => {
            let first = match list {
                SeedList::AllOf(types) => types.first().map(|of| of.0),
                SeedList::Parts(parts) => parts.by_type.first().map(|of| of.node_type),
                _ => None,
            };
            let owner = first.filter(|_| given.send_positions).map(SeedOwner::Nodes);
            outputs.extend(owner.map(Output::SeedPositions));
            for owned in Columns::of_nodes(resolver.graph).matching(&given.columns)? {
                resolver.used.push(owned.full_name());
                let owner = SeedOwner::Nodes(owned.owner);
                outputs
                    .extend(Sent::new(owned.column.clone(), RowsOf::Seeds(owner), None).outputs());
            }
            return Ok(outputs);
        }
    };
    outputs.extend((given.send_positions).then_some(Output::SeedPositions(of_seeds)));
    let mut columns = Vec::new();
    for name in &given.columns {
        let column = resolver.column(owner(resolver, list)?, name)?;
        if !columns.iter().any(|other| Arc::ptr_eq(other, &column)) {
            columns.push(column);
        }
    }
    outputs.extend(
        (columns.into_iter())
            .flat_map(|column| Sent::new(column, RowsOf::Seeds(of_seeds), None).outputs()),
    );
    Ok(outputs)
}
