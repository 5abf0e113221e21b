//! `hopfeed._core`: the client crate, for Python. `_core.pyi` describes it.
//!
//! No thread of the core ever takes the GIL, so a busy training loop and the loader do not hold
//! each other up. Python starts calls, waits for them, and collects the log.

mod bucket;
mod calls;
mod client;
mod log;
mod memory;
mod process;
mod replies;
mod requests;

use pyo3::prelude::*;

/// glibc gives a batch's large lists back to the kernel, and the next batch faults them in again.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

#[pymodule]
mod _core {
    use hopfeed_client::order;
    use pyo3::buffer::PyBuffer;
    use pyo3::prelude::*;

    #[pymodule_export]
    use crate::bucket::{cache_folder, is_url, redact_urls};
    #[pymodule_export]
    use crate::calls::{Call, CallOptions, Latch, Retries};
    #[pymodule_export]
    use crate::client::{Access, Client, parse_uris};
    #[pymodule_export]
    use crate::log::take_log;
    #[pymodule_export]
    use crate::memory::Exported;
    #[pymodule_export]
    use crate::process::count_tasks;
    #[pymodule_export]
    use crate::replies::{BufferPool, Field, NodeSet, Reply, Route, RowCache};
    #[pymodule_export]
    use crate::requests::{Request, Upload};

    #[pymodule_export]
    const DRAW_VERSION: u32 = hopfeed_store::DRAW_VERSION;

    #[pymodule_export]
    const IDS: [&str; 10] = hopfeed_client::IDS;

    #[pymodule_init]
    fn start(_module: &Bound<'_, PyModule>) -> PyResult<()> {
        crate::log::start();
        Ok(())
    }

    fn replace_places(
        py: Python,
        places: PyBuffer<i64>,
        order: impl FnOnce(&mut dyn Iterator<Item = u64>) -> Vec<u64> + Send,
    ) -> PyResult<()> {
        let listed = places.to_vec(py)?;
        let positions = py.detach(|| order(&mut listed.into_iter().map(|place| place as u64)));
        places.copy_from_slice(py, bytemuck::cast_slice(&positions))
    }

    #[pyfunction]
    fn shuffle(
        py: Python,
        places: PyBuffer<i64>,
        length: u64,
        seed: u64,
        epoch: u64,
    ) -> PyResult<()> {
        replace_places(py, places, |places| {
            order::shuffled(places, length, seed, epoch)
        })
    }

    #[pyfunction]
    fn draw_weighted(
        places: PyBuffer<i64>,
        sums: Bound<PyAny>,
        seed: u64,
        epoch: u64,
    ) -> PyResult<()> {
        let (py, sums) = (sums.py(), crate::memory::borrow(&sums)?);
        replace_places(py, places, |places| {
            order::weighted(places, bytemuck::cast_slice(&sums), seed, epoch)
        })
    }

    #[pyfunction]
    #[pyo3(signature = (*words))]
    fn mixed(words: Vec<u64>) -> u64 {
        hopfeed_store::Key::mixed(&words)
    }
}
