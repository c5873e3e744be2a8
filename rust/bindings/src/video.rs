//! Lends the core `rollstore.storage.video`, which has PyAV.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::time::{Duration, Instant};

use pyo3::prelude::*;
use pyo3::types::PyBytes;
use rollstore_core::codec::video::Library;
use rollstore_core::layout::Video;
use rollstore_core::{Error, Result};

use crate::array::Array;
use crate::encoding::Encoding;
use crate::errors::FormatError;

pub struct PyAv;

static DECODING: AtomicUsize = AtomicUsize::new(0);
static IS_EXITING: AtomicBool = AtomicBool::new(false);

fn with_module<T>(call: impl FnOnce(Bound<'_, PyModule>) -> PyResult<T>) -> Result<T> {
    let outcome = Python::try_attach(|py| {
        py.import("rollstore.storage.video").and_then(call).map_err(|error| {
            match error.is_instance_of::<FormatError>(py) {
                true => Error::Format(error.value(py).to_string()),
                false => Error::Foreign(Box::new(error)),
            }
        })
    });
    outcome.unwrap_or_else(exiting)
}

fn exiting<T>() -> Result<T> {
    Err(Error::Busy("video cannot be encoded or decoded while the interpreter exits".into()))
}

impl Library for PyAv {
    fn decode(
        &self,
        group: &[u8],
        frames: &[u32],
        shape: [usize; 3],
        take: &mut (dyn FnMut(u32, &[u8]) + Send),
    ) -> Result<()> {
        let decode = |module: Bound<'_, PyModule>| {
            for item in module.call_method1("decode", (PyBytes::new(module.py(), group), frames, shape))?.try_iter()? {
                let (frame, pixels): (u32, Bound<'_, PyAny>) = item?.extract()?;
                let pixels = Array::of(&pixels)?;
                let bytes = pixels.bytes();
                module.py().detach(|| take(frame, bytes));
            }
            Ok(())
        };
        DECODING.fetch_add(1, SeqCst);
        let outcome = if IS_EXITING.load(SeqCst) { exiting() } else { with_module(decode) };
        DECODING.fetch_sub(1, SeqCst);
        outcome
    }

    fn encode(&self, video: Video, pictures: &[u8], shape: [usize; 3]) -> Result<Vec<Vec<u8>>> {
        let settings = serde_json::json!(video).to_string();
        let _encoding = Encoding::begin();
        with_module(|module| {
            let frames = module.call_method1("encode", (settings, PyBytes::new(module.py(), pictures), shape))?;
            frames.try_iter()?.map(|frame| Ok(frame?.cast::<PyBytes>()?.as_bytes().to_vec())).collect()
        })
    }
}

/// Waits for the threads that decode ahead. One that came back to an interpreter that has ended would abort the process.
#[pyfunction]
pub fn stop_decoding(py: Python<'_>) {
    IS_EXITING.store(true, SeqCst);
    let began = Instant::now();
    py.detach(|| {
        // A forked child counts its parent's threads too.
        while DECODING.load(SeqCst) > 0 && began.elapsed() < Duration::from_secs(2) {
            std::thread::sleep(Duration::from_millis(1));
        }
    });
}
