//! Finds the types that a table's name stands for.

use hopfeed_store::Store;
use hopfeed_store::schema::{Schema, TableSchema};

use crate::quoted;

/// A type, by its place in the manifest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
pub enum Owner {
    Nodes(usize),
    Edges(usize),
}

impl Owner {
    pub fn name(self, store: &Store) -> &str {
        match self {
            Self::Nodes(index) => &store.node_types[index].name,
            Self::Edges(index) => &store.edge_types[index].name,
        }
    }

    /// `None` for edges that come from another type's table.
    pub fn table<'a>(self, store: &Store, schema: &'a Schema) -> Option<&'a TableSchema> {
        match self {
            Self::Nodes(_) => schema.nodes.get(self.name(store)).map(|of| &of.table),
            Self::Edges(_) => schema.edges.get(self.name(store)).map(|of| &of.table),
        }
    }

    /// Those that have tables.
    fn all<'a>(store: &'a Store, schema: &'a Schema) -> impl Iterator<Item = Self> + 'a {
        let nodes = (0..store.node_types.len()).map(Self::Nodes);
        (nodes.chain((0..store.edge_types.len()).map(Self::Edges)))
            .filter(|owner| owner.table(store, schema).is_some())
    }

    /// A node type goes by its name. An edge type goes by `source/relation/target`, or by its
    /// relation. A graph's only type of a kind is also `nodes` or `edges`.
    pub fn named(store: &Store, schema: &Schema, name: &str) -> Result<Self, String> {
        let all = || Self::all(store, schema);
        let is_short_for = |owner: &Self| match *owner {
            Self::Nodes(_) => name == "nodes",
            Self::Edges(at) => name == "edges" || name == store.manifest.edge_types[at].relation,
        };
        let exact = all().find(|owner| owner.name(store) == name);
        match (exact, &Vec::from_iter(all().filter(is_short_for))[..]) {
            (Some(owner), _) | (None, &[owner]) => Ok(owner),
            _ => {
                let known = Vec::from_iter(all().take(20).map(|owner| quoted(owner.name(store))));
                Err(format!(
                    "the store has no single table {}; choose from [{}]",
                    quoted(name),
                    known.join(", ")
                ))
            }
        }
    }
}

/// For each table, the type that it is named for, and then the others that it gives rows.
///
/// Types that were built from the same files get their later rows from one table too, unless they
/// are given their own. Only a node type's table gives nodes.
pub fn types_of_tables(
    store: &Store,
    schema: &Schema,
    names: &[&str],
) -> Result<Vec<Vec<Owner>>, String> {
    let named = names.iter().map(|name| Owner::named(store, schema, name));
    let mut taken = named.collect::<Result<Vec<_>, _>>()?;
    if let Some(twice) = (1..taken.len()).find(|&at| taken[..at].contains(&taken[at])) {
        return Err(format!("the table {} is given twice", quoted(names[twice])));
    }
    let group = |owner: Owner| owner.table(store, schema).and_then(|table| table.group);
    let mut types = Vec::from_iter(taken.iter().map(|&owner| vec![owner]));
    for own in &mut types {
        let is_beside = |other: &Owner| group(own[0]).is_some() && group(*other) == group(own[0]);
        let mut others = Vec::from_iter(Owner::all(store, schema).filter(is_beside));
        let is_nodes = |owner: &Owner| matches!(owner, Owner::Nodes(_));
        if is_nodes(&own[0]) || !others.iter().any(is_nodes) {
            others.retain(|other| !taken.contains(other));
            taken.extend(&others);
            own.extend(others);
        }
    }
    Ok(types)
}
