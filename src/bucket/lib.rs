//! Inputs and stores in object storage.
