//! Shares memory with Python in both directions, since a copy of a batch would cost as much as
//! receiving it.

#![allow(unsafe_code)]

use std::ffi::c_int;
use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;
use std::sync::Arc;

use bytes::Bytes;
use hopfeed_client::Buffer;
use pyo3::buffer::PyBuffer;
use pyo3::exceptions::PyValueError;
use pyo3::ffi;
use pyo3::prelude::*;

use crate::calls::raised;

/// The memory of a numpy array of bytes, which Python leaves alone while the core has it.
///
/// It holds the array and not its `PyBuffer`, whose release would take the GIL.
pub struct Borrowed {
    bytes: NonNull<[u8]>,
    _array: Py<PyAny>,
}

// SAFETY: it is the only way to these bytes in Rust, like a `Box`.
unsafe impl Send for Borrowed {}
unsafe impl Sync for Borrowed {}

impl Borrowed {
    fn new(array: &Bound<PyAny>, is_written: bool) -> PyResult<Self> {
        let buffer = PyBuffer::<u8>::get(array)?;
        let start = NonNull::new(buffer.buf_ptr().cast::<u8>());
        let is_usable = buffer.is_c_contiguous() && !(is_written && buffer.readonly());
        let start = (start.filter(|_| is_usable))
            .ok_or_else(|| PyValueError::new_err("the array cannot be shared"))?;
        let bytes = NonNull::slice_from_raw_parts(start, buffer.len_bytes());
        Ok(Self {
            bytes,
            _array: array.clone().unbind(),
        })
    }

    pub fn for_writing(array: &Bound<PyAny>) -> PyResult<Self> {
        Self::new(array, true)
    }
}

/// For reading only.
pub fn borrow(array: &Bound<PyAny>) -> PyResult<Bytes> {
    Borrowed::new(array, false).map(Bytes::from_owner)
}

impl Deref for Borrowed {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: numpy neither moves nor frees the memory of an array that is referred to.
        unsafe { self.bytes.as_ref() }
    }
}

impl DerefMut for Borrowed {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as above. Only `for_writing` hands out a value on which this can be called.
        unsafe { self.bytes.as_mut() }
    }
}

impl AsRef<[u8]> for Borrowed {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

/// The base of a tensor's array, and so of every view of it. Its memory is reused only after that.
#[pyclass(frozen, module = "hopfeed._core")]
pub struct Exported {
    start: usize,
    len: usize,
    pub buffer: Arc<Buffer>,
}

impl Exported {
    pub fn new(mut buffer: Buffer) -> Self {
        Self {
            start: buffer.as_mut_ptr().expose_provenance(),
            len: buffer.len(),
            buffer: Arc::new(buffer),
        }
    }
}

#[pymethods]
impl Exported {
    /// For memory that outlives a call. A [`Borrowed`] that one of the core's threads drops is freed
    /// only at the core's next call, because those threads never take the GIL.
    #[staticmethod]
    fn zeroed(py: Python, len: usize) -> PyResult<Self> {
        (Buffer::zeroed(len).map(Self::new)).map_err(|error| raised(py, error))
    }

    unsafe fn __getbuffer__(
        this: Bound<Self>,
        view: *mut ffi::Py_buffer,
        flags: c_int,
    ) -> PyResult<()> {
        let Self { start, len, .. } = *this.get();
        let start = std::ptr::with_exposed_provenance_mut(start);
        // SAFETY: the view keeps `this` alive, and Rust does not write to the buffer again. It reads
        // only a cache's, which Python has finished writing by then.
        match unsafe { ffi::PyBuffer_FillInfo(view, this.as_ptr(), start, len as isize, 0, flags) }
        {
            0 => Ok(()),
            _ => Err(PyErr::fetch(this.py())),
        }
    }
}
