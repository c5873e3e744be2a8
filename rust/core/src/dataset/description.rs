//! `dataset.json`: what a dataset holds, and where in a row each field is.

use std::io::Read;
use std::path::Path;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use crate::error::{At, fail};
use crate::layout::{Field, Layout, Medium};
use crate::{Error, Result, os};

pub const FILE: &str = "dataset.json";
pub const MAX_BYTES: usize = 64 << 20;
/// The newest. A dataset is written as version 1 unless it has a codec for pictures.
const VERSION: u64 = 2;

#[derive(Clone)]
pub struct Description {
    /// Ties the segments to this dataset.
    pub uid: u64,
    pub layout: Arc<Layout>,
    /// The spaces and the metadata, which the core only keeps.
    pub about: Box<RawValue>,
}

#[derive(Serialize, Deserialize)]
struct Body {
    uid: String,
    row_size: usize,
    fields: Vec<Field>,
    about: Box<RawValue>,
}

#[derive(Deserialize)]
struct Envelope<'a> {
    format: String,
    version: u64,
    #[serde(borrow)]
    dataset: Option<&'a RawValue>,
}

/// The one spelling of the file around its body, so that no byte is left unchecked.
fn enclose(body: &str, version: u64) -> String {
    let crc = crc32fast::hash(body.as_bytes());
    format!(r#"{{"format":"rollstore","version":{version},"crc32":"{crc:08x}","dataset":{body}}}"#)
}

fn version_of(layout: &Layout) -> u64 {
    if layout.has_pictures() { VERSION } else { 1 }
}

impl Description {
    pub fn new(uid: u64, layout: Layout, about: String) -> Result<Description> {
        let about = RawValue::from_string(about).map_err(|error| Error::Invalid(format!("metadata: {error}")))?;
        Ok(Description { uid, layout: Arc::new(layout), about })
    }

    pub fn parse(bytes: &[u8]) -> std::result::Result<Description, String> {
        let unreadable = |error: serde_json::Error| format!("is damaged or is not rollstore's: {error}");
        let envelope: Envelope = serde_json::from_slice(bytes).map_err(unreadable)?;
        if envelope.format != "rollstore" {
            return Err(format!("is not rollstore's: expected the format \"rollstore\", got {:?}", envelope.format));
        }
        if envelope.version > VERSION {
            let version = envelope.version;
            return Err(format!("has format version {version}, newer than the {VERSION} read here: upgrade rollstore"));
        }
        if bytes.starts_with(super::replace::BEFORE_NAME.as_bytes()) {
            return Err("was replaced after the dataset was opened, or is a damaged link".into());
        }
        let body = envelope.dataset.map_or("", RawValue::get);
        if enclose(body, envelope.version).as_bytes() != bytes {
            return Err("fails its checksum: it was damaged, edited or reformatted after it was written".into());
        }
        let body: Body = serde_json::from_str(body).map_err(unreadable)?;
        let uid = u64::from_str_radix(&body.uid, 16).map_err(|_| format!("has the malformed uid {:?}", body.uid))?;
        let layout = Layout::checked(body.fields, body.row_size, Medium::Files { compress: true })
            .map_err(|error| format!("describes impossible rows: {error}"))?;
        if envelope.version != version_of(&layout) {
            return Err(format!("is damaged: its codecs are not those of format version {}", envelope.version));
        }
        Ok(Description { uid, layout: Arc::new(layout), about: body.about })
    }

    pub fn to_bytes(&self) -> Vec<u8> {
        let Layout { row_size, ref fields, .. } = *self.layout;
        let body =
            Body { uid: format!("{:016x}", self.uid), row_size, fields: fields.clone(), about: self.about.clone() };
        enclose(&serde_json::to_string(&body).expect("a checked layout can be written"), version_of(&self.layout))
            .into_bytes()
    }

    pub fn read(folder: &Path) -> Result<Description> {
        let (path, mut bytes) = (folder.join(FILE), Vec::new());
        let file = std::fs::File::open(&path).at(&path)?;
        if file.take(MAX_BYTES as u64 + 1).read_to_end(&mut bytes).at(&path)? > MAX_BYTES {
            fail!(Format, "{} is larger than the limit of {MAX_BYTES} bytes", path.display());
        }
        Description::parse(&bytes).map_err(|reason| Error::Format(format!("{} {reason}", path.display())))
    }

    /// Writes it into a folder that exists. Unless `replace`, a description that is there already is an error.
    pub fn write(&self, folder: &Path, replace: bool) -> Result<()> {
        let (path, bytes) = (folder.join(FILE), self.to_bytes());
        if bytes.len() > MAX_BYTES {
            fail!(Invalid, "metadata: expected at most {MAX_BYTES} bytes with the spaces, got {}", bytes.len());
        }
        os::publish(&path, &bytes, replace).at(&path)?;
        os::sync_name(folder).at(folder)
    }
}
