//! Completes a batch's edges, once its nodes are chosen.

use super::builder::SubgraphBuilder;
use super::choose::{Choice, Chooser, Chosen, HopRequest, Keep};
use super::induce::induce;
use super::relabel::Relabeller;
use super::{Completion, Layout, SampleError, SampledEdges, mirror};

impl<'a> SubgraphBuilder<'a> {
    /// The batch's edges, given those that were drawn.
    pub fn complete(&mut self, drawn: Vec<SampledEdges>) -> Result<Vec<SampledEdges>, SampleError> {
        match self.config.layout {
            Layout::Directional | Layout::Blocks => Ok(drawn),
            Layout::Bidirectional => self.with_images(&drawn),
            Layout::Induced => {
                self.replaced_edges = std::mem::take(&mut self.num_edges);
                self.edges_into_batch(None)
            }
        }
    }

    /// Every eligible edge from these rows, which are the batch's first, to any of its rows.
    pub fn edges_from(&mut self, seeds: &[Relabeller]) -> Result<Vec<SampledEdges>, SampleError> {
        self.edges_into_batch(Some(seeds))
    }

    /// From `origins`, or else from the batch itself.
    fn request_into_batch<'f>(
        &'f self,
        origins: Option<&'f [Relabeller]>,
        edge_type: usize,
    ) -> HopRequest<'a, 'f> {
        let filter = &self.filters[edge_type];
        let sources = &origins.unwrap_or(&self.reached)[filter.edges.source];
        let targets = &self.reached[filter.edges.target];
        let has_none = !filter.config.is_completed() || sources.nodes().is_empty();
        HopRequest {
            filter,
            frontier: if has_none {
                targets.frontier(0..0)
            } else {
                targets.all()
            },
            choice: Choice::Among(sources),
            keep: match origins {
                Some(_) => Keep::default(),
                None => self.keep(edge_type, Layout::Directional),
            },
        }
    }

    fn edges_into_batch(
        &mut self,
        origins: Option<&[Relabeller]>,
    ) -> Result<Vec<SampledEdges>, SampleError> {
        let requests = (0..self.filters.len()).map(|of| self.request_into_batch(origins, of));
        let (mut fetched, mut edges) = (self.fetch(requests)?.into_iter(), Vec::new());
        let are_fetched = fetched.len() > 0;
        for (edge_type, filter) in self.filters.iter().enumerate() {
            let request = self.request_into_batch(origins, edge_type);
            edges.push(if let Some(picks) = fetched.next() {
                let (mut found, picks) = (request.keep.lists(), Chosen::Fetched(picks));
                self.admit(filter, &picks, false)?;
                self.add(filter, &picks, &mut found).map(|()| found)?
            } else {
                let sources = &origins.unwrap_or(&self.reached)[filter.edges.source];
                let found = self.choosing(|chooser| induce(request, sources, chooser))?;
                self.num_edges += found.sources.len() as u64;
                found
            });
        }
        if are_fetched {
            self.fill_in(&mut edges);
        }
        Ok(edges)
    }

    fn with_images(&mut self, drawn: &[SampledEdges]) -> Result<Vec<SampledEdges>, SampleError> {
        let mut all = Vec::new();
        self.num_edges = 0;
        for ((filter, wanted), own) in (self.filters.iter().zip(&self.config.edge_types)).zip(drawn)
        {
            let sources = self.reached[filter.edges.source].nodes();
            let mut joints = match wanted.completion {
                Completion::Own if filter.edges.source == filter.edges.target => {
                    mirror::own_images(own, filter, self.reached[filter.edges.source].all())
                }
                Completion::MirrorOf(other) => {
                    let ends = (sources, self.reached[filter.edges.target].all());
                    let originals = (self.filters[other].edges, &drawn[other]);
                    // Each has been paid for with its original.
                    let chooser = Chooser::unlimited(self.limits.cancelled);
                    mirror::stored_images(originals, filter, ends, chooser)?
                }
                Completion::Own | Completion::Nothing => Vec::new(),
            };
            joints.extend(mirror::drawn(own));
            let edges = mirror::coalesced(joints, filter)?;
            self.num_edges += edges.sources.len() as u64;
            self.limits.check_edges(self.num_edges)?;
            all.push(edges);
        }
        Ok(all)
    }
}
