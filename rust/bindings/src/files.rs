//! A dataset's folder: making it, describing it, and opening what is committed in it.

use std::path::PathBuf;
use std::sync::Arc;

use numpy::PyReadonlyArray1;
use pyo3::prelude::*;
use rollstore_core::dataset::{self, Dataset, Description};
use rollstore_core::layout::{Codec, Field, Layout, Medium, Place};
use rollstore_core::{Error, source};

use crate::errors::{FormatError, OrRaise};
use crate::source::Source;
use crate::spec;

/// A dataset's path as an argument: the folder that has its files.
pub struct Folder(pub PathBuf);

impl FromPyObject<'_, '_> for Folder {
    type Error = PyErr;

    fn extract(path: Borrowed<PyAny>) -> PyResult<Folder> {
        Ok(Folder(dataset::follow(&path.extract::<PathBuf>()?)))
    }
}

impl std::ops::Deref for Folder {
    type Target = std::path::Path;

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

/// Writes the description of an empty dataset into a folder that it makes if need be.
///
/// `codecs` has some fields' numbers, each with its codec as the description spells it.
#[pyfunction]
pub fn create_dataset(
    py: Python<'_>,
    path: PathBuf,
    uid: u64,
    fields: Vec<spec::Field>,
    codecs: Vec<(usize, String)>,
    about: String,
) -> PyResult<()> {
    let mut fields = spec::fields(fields)?;
    for (number, codec) in codecs {
        let codec =
            serde_json::from_str(&codec).map_err(|error| Error::Invalid(format!("compress: {error}"))).or_raise()?;
        fields.get_mut(number).into_iter().for_each(|field| field.place = Place::Heap { offset: 0, codec });
    }
    let layout = Layout::arrange(fields, Medium::Files { compress: false }).or_raise()?;
    let description = Description::new(uid, layout, about).or_raise()?;
    std::fs::create_dir_all(&path).map_err(|source| Error::Io { path: path.clone(), source }).or_raise()?;
    py.detach(|| description.write(&path, false)).or_raise()
}

/// What the Python layer put in the description, and each field's name, role, dtype, shape and whether it is variable.
type Contents = (String, Vec<(String, String, String, Vec<usize>, bool)>);

fn contents(description: &Description) -> Contents {
    let field = |field: &Field| {
        let role = format!("{:?}", field.role).to_lowercase();
        (field.name.clone(), role, field.dtype.name(), field.shape.clone(), field.variable)
    };
    (description.about.get().into(), description.layout.fields.iter().map(field).collect())
}

#[pyfunction]
pub fn describe(path: Folder) -> PyResult<Contents> {
    Ok(contents(&Description::read(&path).or_raise()?))
}

fn codecs_of(description: &Description) -> Vec<String> {
    let codec = |field: &Field| if let Place::Heap { codec, .. } = field.place { codec } else { Codec::Raw };
    description.layout.fields.iter().map(|field| serde_json::json!(codec(field)).to_string()).collect()
}

/// Each field's, as the description spells it.
#[pyfunction]
pub fn codecs(path: Folder) -> PyResult<Vec<String>> {
    Ok(codecs_of(&Description::read(&path).or_raise()?))
}

/// The variable fields take their limits from `fields`, which has no bearing on where anything is stored.
#[pyfunction]
pub fn set_about(py: Python<'_>, path: Folder, fields: Vec<spec::Field>, about: String) -> PyResult<()> {
    let limits = spec::fields(fields)?;
    let replace = || {
        let Description { uid, layout, .. } = Description::read(&path)?;
        let mut layout = (*layout).clone();
        layout
            .fields
            .iter_mut()
            .zip(limits)
            .filter(|(own, _)| own.variable)
            .for_each(|(own, new)| own.shape = new.shape);
        Description::new(uid, layout, about)?.write(&path, true)
    };
    py.detach(replace).or_raise()
}

/// Whether some step came with a cost, from the indexes' headers alone.
#[pyfunction]
pub fn cost_given(py: Python<'_>, path: Folder) -> PyResult<bool> {
    py.detach(|| dataset::cost_given(&path)).or_raise()
}

#[pyfunction]
pub fn is_own_file(name: PathBuf) -> bool {
    name.to_str().is_some_and(dataset::is_own_file)
}

#[pyfunction]
pub fn follow(path: Folder) -> PathBuf {
    path.0
}

/// Afterwards `draft` is gone, or is the old folder.
#[pyfunction]
pub fn replace_dataset(py: Python<'_>, draft: PathBuf, target: PathBuf) -> PyResult<()> {
    py.detach(|| dataset::replace(&draft, &target)).or_raise()
}

#[pyclass(frozen, module = "rollstore._core")]
pub struct Snapshot(Arc<dataset::Snapshot>);

#[pymethods]
impl Snapshot {
    /// What is committed now, or what was when `pin` was taken.
    #[new]
    #[pyo3(signature = (path, pin=None))]
    fn new(py: Python<'_>, path: Folder, pin: Option<&str>) -> PyResult<Snapshot> {
        let pin = pin.map(serde_json::from_str).transpose().map_err(|error| FormatError::new_err(error.to_string()))?;
        let open = || pin.map_or_else(|| dataset::Snapshot::open(&path), |pin| dataset::Snapshot::reopen(&path, pin));
        Ok(Snapshot(Arc::new(py.detach(open).or_raise()?)))
    }

    fn describe(&self) -> Contents {
        contents(&self.0.description)
    }

    /// Text that only `Snapshot` reads. Pickled datasets hold it.
    fn pin(&self) -> String {
        serde_json::json!(self.0.pin()).to_string()
    }

    /// Where its files are.
    fn folder(&self) -> PathBuf {
        self.0.folder.clone()
    }

    fn uid(&self) -> u64 {
        self.0.description.uid
    }

    fn steps(&self) -> u64 {
        self.0.steps()
    }

    fn size(&self) -> u64 {
        self.0.size()
    }

    fn codecs(&self) -> Vec<String> {
        codecs_of(&self.0.description)
    }

    fn cost_given(&self) -> bool {
        self.0.cost_given()
    }

    /// Reads the index.
    fn source(&self, py: Python<'_>) -> PyResult<Source> {
        Ok(Source(source::Source::Dataset(Arc::new(py.detach(|| Dataset::new(self.0.clone())).or_raise()?))))
    }

    /// Calls `progress` with the bytes checked so far, now and then. Sorted `ids` limit it to those episodes.
    #[pyo3(signature = (progress, ids=None))]
    fn verify(&self, py: Python<'_>, progress: Py<PyAny>, ids: Option<PyReadonlyArray1<i64>>) -> PyResult<()> {
        let ids = ids.as_ref().map(|ids| ids.as_slice().map(bytemuck::cast_slice)).transpose()?;
        let mut outcome = Ok(());
        let report = |bytes| {
            outcome = Python::attach(|py| py.check_signals().and_then(|()| progress.call1(py, (bytes,)).map(drop)));
            outcome.is_ok()
        };
        py.detach(|| self.0.verify(ids, report)).or_raise()?;
        outcome
    }
}
