//! The files that `Dataset.annotate` adds.

use std::path::PathBuf;
use std::sync::Arc;

use numpy::{PyArray1, PyReadonlyArray1};
use pyo3::prelude::*;
use pyo3::types::PyBytes;
use rollstore_core::dataset::annotation;

use crate::errors::OrRaise;
use crate::source::Source;

#[pyclass(frozen, module = "rollstore._core")]
pub struct Annotation(pub Arc<annotation::Annotation>);

#[pymethods]
impl Annotation {
    #[new]
    fn new(path: PathBuf) -> PyResult<Annotation> {
        Ok(Annotation(Arc::new(annotation::Annotation::open(&path).or_raise()?)))
    }

    /// Writes a file with this content and no slots, all at once.
    #[staticmethod]
    fn publish(py: Python<'_>, path: PathBuf, content: &[u8]) -> PyResult<()> {
        py.detach(|| annotation::Annotation::publish(&path, content)).or_raise()
    }

    /// What was published, verified, without a map.
    #[staticmethod]
    fn read(path: PathBuf) -> PyResult<Vec<u8>> {
        annotation::Annotation::read(&path).or_raise()
    }

    /// Four numbers for each episode of a dataset: the series, share and attempt of its first row, and that row.
    #[staticmethod]
    fn origins<'py>(py: Python<'py>, source: &Source) -> PyResult<Bound<'py, PyArray1<i64>>> {
        let dataset = source.dataset()?;
        let origin = |track| {
            let (name, row) = dataset.origin(track);
            [name.series.into(), name.share.into(), name.attempt.into(), row as i64]
        };
        Ok(PyArray1::from_iter(py, (0..dataset.episode_count()).flat_map(origin)))
    }

    fn verify(&self, py: Python<'_>) -> PyResult<()> {
        py.detach(|| self.0.verify()).or_raise()
    }

    /// What was published, verified.
    fn content<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyBytes>> {
        self.verify(py).map(|()| PyBytes::new(py, self.0.heap()))
    }
}

#[pyclass(module = "rollstore._core")]
pub struct AnnotationWriter(annotation::AnnotationWriter, Py<Source>);

#[pymethods]
impl AnnotationWriter {
    /// `size` is that of one value, or `None` for text.
    #[new]
    fn new(path: PathBuf, source: Py<Source>, size: Option<usize>) -> PyResult<AnnotationWriter> {
        let size = size.unwrap_or(annotation::TEXT_SLOT);
        Ok(AnnotationWriter(
            annotation::AnnotationWriter::create(&path, source.get().dataset()?, size).or_raise()?,
            source,
        ))
    }

    fn write(&mut self, first: u64, count: u64, values: PyReadonlyArray1<u8>) -> PyResult<()> {
        self.0.write(self.1.get().dataset()?, first, count, values.as_slice()?).or_raise()
    }

    fn write_texts(&mut self, first: u64, texts: Vec<String>) -> PyResult<()> {
        self.0.write_texts(self.1.get().dataset()?, first, texts).or_raise()
    }

    fn finish(&mut self, py: Python<'_>) -> PyResult<()> {
        py.detach(|| self.0.finish()).or_raise()
    }
}
