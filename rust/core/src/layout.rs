//! Where each field of a row lives.
//!
//! A row is written when an observation arrives: the observation, and the action, reward, flags and extras that led
//! to it. A reset writes a row with an observation alone, so a step is two neighbouring rows.

use serde::{Deserialize, Serialize};

use crate::Result;
use crate::dtype::Dtype;
use crate::error::fail;

pub const MAX_FIELDS: usize = 1024;
pub const MAX_AXES: usize = 16;
pub const MAX_FIELD_BYTES: usize = 1 << 28;
pub const MAX_ROW_BYTES: usize = 1 << 21;
/// Fields of this size and above are kept out of the row, so that reading rewards reads no pixels.
const LARGE: usize = 1024;
pub const HEADER_BYTES: usize = 8;
/// A row refers to a heap value by its offset, its length, and the distance back to any base.
pub const HEAP_REF_BYTES: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Role {
    /// Part of the observation. These fields come first.
    Obs,
    /// Part of the step that led to the observation: zero in an episode's first row.
    Step,
    /// The info that came with the observation, a reset's too.
    Info,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "in", rename_all = "lowercase")]
pub enum Place {
    #[default]
    #[serde(skip)]
    Nowhere,
    Row {
        offset: usize,
    },
    /// An array of its own, with one slot for each row.
    Plane {
        plane: usize,
    },
    /// In the heap, with the reference at `offset` in the row.
    Heap {
        offset: usize,
        codec: Codec,
    },
    /// In a file that was added to a dataset later. No description has this place.
    #[serde(skip)]
    Annotation {
        number: usize,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Codec {
    Raw,
    Lz4,
    Jpeg(Jpeg),
    Video(Video),
}

/// The settings with which new pictures are encoded.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Jpeg {
    /// `None` if the pictures were encoded elsewhere.
    pub quality: Option<u8>,
    /// The files have red and blue swapped.
    pub bgr: bool,
    /// The height and width of the pictures that writers are given, if they resize them.
    pub given: Option<[u16; 2]>,
}

/// As [`Jpeg`]. Each group of frames names its own codec, so these say nothing about those that were copied.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Video {
    pub codec: VideoCodec,
    pub crf: Option<u8>,
    pub keyframe_interval: Option<u16>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum VideoCodec {
    Av1,
    H264,
    Hevc,
    Mpeg4,
}

/// One leaf of a step: an array of a fixed shape or, if `variable`, a byte string no longer than that shape.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Field {
    pub name: String,
    pub role: Role,
    pub dtype: Dtype,
    pub shape: Vec<usize>,
    pub variable: bool,
    /// It can be written again, which only a ring allows.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub mutable: bool,
    #[serde(default)]
    pub place: Place,
    #[serde(skip)]
    size: usize,
}

impl Field {
    pub fn new(name: &str, role: Role, dtype: Dtype, shape: &[usize]) -> Field {
        Field {
            name: name.into(),
            role,
            dtype,
            shape: shape.into(),
            variable: false,
            mutable: false,
            place: Place::Nowhere,
            size: 0,
        }
    }

    /// The bytes of one value; of the longest, if variable.
    #[inline]
    pub fn size(&self) -> usize {
        self.size
    }

    #[inline]
    pub fn elements(&self) -> usize {
        self.size / self.dtype.size()
    }

    #[inline]
    pub fn is_in_row(&self) -> bool {
        matches!(self.place, Place::Row { .. })
    }

    /// Its codec, if that is one for pictures.
    #[inline]
    pub fn picture_codec(&self) -> Option<Codec> {
        match self.place {
            Place::Heap { codec: codec @ (Codec::Jpeg(_) | Codec::Video(_)), .. } => Some(codec),
            _ => None,
        }
    }

    /// The height, width and channels, if its values can be pictures.
    pub fn picture_shape(&self) -> Option<[usize; 3]> {
        let [height, width, channels] = match self.shape[..] {
            [height, width] => [height, width, 1],
            [height, width, channels @ (1 | 3)] => [height, width, channels],
            _ => return None,
        };
        let fits = [height, width].iter().all(|side| (1..=usize::from(u16::MAX)).contains(side));
        (fits && self.dtype == Dtype::Uint8).then_some([height, width, channels])
    }

    /// The bytes of one slot in a plane. A variable value there follows its length, a `u64`.
    #[inline]
    pub fn stride(&self) -> usize {
        self.size.next_multiple_of(8) + if self.variable { 8 } else { 0 }
    }

    fn measure(&mut self) -> Result<()> {
        let Field { name, shape, .. } = self;
        if shape.len() > MAX_AXES {
            fail!(Invalid, "{name}: expected at most {MAX_AXES} axes, got {}", shape.len());
        }
        let unless_empty = shape.iter().try_fold(self.dtype.size(), |size, &axis| size.checked_mul(axis.max(1)));
        match unless_empty {
            Some(size) if size <= MAX_FIELD_BYTES => self.size = if shape.contains(&0) { 0 } else { size },
            _ => fail!(Invalid, "{name}: expected at most {MAX_FIELD_BYTES} bytes a step, got the shape {shape:?}"),
        }
        Ok(())
    }
}

/// What the rows are laid out for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Medium {
    Ring { compress: bool },
    Files { compress: bool },
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Layout {
    pub fields: Vec<Field>,
    pub row_size: usize,
    /// How many fields make the observation.
    pub obs_fields: usize,
    /// The field in each plane.
    pub planes: Vec<usize>,
    pub reward: usize,
    pub cost: Option<usize>,
    pub terminated: usize,
    pub truncated: usize,
}

impl Layout {
    /// Gives each field a place. The observation goes last in the row, so that a step is one stretch of memory.
    ///
    /// A field whose place already names a codec keeps that codec.
    pub fn arrange(mut fields: Vec<Field>, medium: Medium) -> Result<Layout> {
        fields.iter_mut().try_for_each(Field::measure)?;
        let mut order: Vec<usize> = (0..fields.len()).collect();
        order.sort_by_key(|&index| (fields[index].role == Role::Obs, std::cmp::Reverse(fields[index].dtype.size())));
        let (mut end, mut planes) = (HEADER_BYTES, 0);
        let mut reserve = |size: usize, alignment: usize| {
            end = end.next_multiple_of(alignment) + size;
            end - size
        };
        for index in order {
            let field = &mut fields[index];
            field.place = match (field.name.as_str(), medium) {
                ("terminated", _) => Place::Row { offset: 0 },
                ("truncated", _) => Place::Row { offset: 1 },
                (_, Medium::Files { .. }) if field.variable => {
                    Place::Heap { offset: reserve(HEAP_REF_BYTES, 8), codec: Codec::Raw }
                }
                (_, Medium::Files { .. }) if field.picture_codec().is_some() => Place::Heap {
                    offset: reserve(HEAP_REF_BYTES, 8),
                    codec: field.picture_codec().unwrap_or(Codec::Raw),
                },
                _ if field.mutable || field.variable => Place::Plane { plane: planes },
                (name, _) if field.size < LARGE || name == "reward" || name == "cost" => {
                    Place::Row { offset: reserve(field.size, field.dtype.size()) }
                }
                (_, Medium::Files { compress } | Medium::Ring { compress })
                    if compress || matches!(field.place, Place::Heap { .. }) =>
                {
                    Place::Heap { offset: reserve(HEAP_REF_BYTES, 8), codec: Codec::Lz4 }
                }
                _ => Place::Plane { plane: planes },
            };
            planes += usize::from(matches!(field.place, Place::Plane { .. }));
        }
        Layout::checked(fields, end.next_multiple_of(8), medium)
    }

    /// This layout with one more field, which lives in the annotation of that number.
    pub fn annotated(&self, mut field: Field, number: usize) -> Result<Layout> {
        field.measure()?;
        field.place = Place::Annotation { number };
        Ok(Layout { fields: [&self.fields[..], &[field]].concat(), ..self.clone() })
    }

    /// Whether any field has a codec for pictures, which takes format version 2.
    pub fn has_pictures(&self) -> bool {
        self.fields.iter().any(|field| field.picture_codec().is_some())
    }

    /// The same rows, with these pictures as their encoded bytes, which are variable values.
    pub fn encoded(&self, pictures: &[usize]) -> Result<Layout> {
        let mut layout = self.clone();
        for &index in pictures {
            let Some(field) = layout.fields.get_mut(index).filter(|field| field.picture_codec().is_some()) else {
                fail!(Invalid, "field {index} holds no encoded pictures");
            };
            (field.variable, field.size) = (true, MAX_FIELD_BYTES);
        }
        Ok(layout)
    }

    /// The same rows, with pictures at the size in which a writer is given them.
    pub fn given(&self) -> Result<Layout> {
        let mut layout = self.clone();
        for field in layout.fields.iter_mut().filter(|field| !field.variable) {
            if let Some(Codec::Jpeg(Jpeg { given: Some([height, width]), .. })) = field.picture_codec() {
                (field.shape[0], field.shape[1]) = (height.max(1).into(), width.max(1).into());
                field.measure()?;
            }
        }
        Ok(layout)
    }

    /// Accepts places that came from a file. Whatever passes can be read without leaving a row.
    pub fn checked(mut fields: Vec<Field>, row_size: usize, medium: Medium) -> Result<Layout> {
        if fields.len() > MAX_FIELDS {
            fail!(Invalid, "expected at most {MAX_FIELDS} fields, got {}", fields.len());
        }
        if !(HEADER_BYTES..=MAX_ROW_BYTES).contains(&row_size) || !row_size.is_multiple_of(8) {
            fail!(Invalid, "expected a row size that is a multiple of 8 up to {MAX_ROW_BYTES}, got {row_size}");
        }
        fields.iter_mut().try_for_each(Field::measure)?;
        let obs_fields = fields.iter().take_while(|field| field.role == Role::Obs).count();
        let in_row = |offset: usize, size, alignment| {
            offset.is_multiple_of(alignment) && offset.checked_add(size).is_some_and(|end| end <= row_size)
        };
        let (mut planes, is_ring) = (Vec::new(), matches!(medium, Medium::Ring { .. }));
        for (index, field) in fields.iter().enumerate() {
            let fits = match field.place {
                Place::Nowhere | Place::Annotation { .. } => false,
                Place::Row { offset } => !field.variable && in_row(offset, field.size, field.dtype.size()),
                Place::Plane { plane } => {
                    planes.push((plane, index));
                    field.stride() > 0 && (is_ring || !field.variable)
                }
                Place::Heap { offset, codec } => {
                    !(is_ring && field.variable)
                        && field.variable == (codec == Codec::Raw)
                        && in_row(offset, HEAP_REF_BYTES, 8)
                        && (field.picture_codec().is_none() || (!is_ring && field.picture_shape().is_some()))
                }
            };
            if !fits || (field.role == Role::Obs) != (index < obs_fields) {
                fail!(Invalid, "{}: {:?} is no place for it in rows of {row_size} bytes", field.name, field.place);
            }
        }
        planes.sort_unstable();
        if planes.iter().enumerate().any(|(number, &(plane, _))| plane != number) {
            fail!(Invalid, "expected planes numbered from 0 with one field each");
        }
        let find =
            |name| fields.iter().position(|field| field.name == name && matches!(field.place, Place::Row { .. }));
        let flag =
            |name, offset| find(name).filter(|&at| fields[at].place == Place::Row { offset } && fields[at].size == 1);
        let (Some(reward), Some(terminated), Some(truncated)) =
            (find("reward"), flag("terminated", 0), flag("truncated", 1))
        else {
            fail!(Invalid, "expected the fields reward, terminated and truncated in the row");
        };
        let cost = find("cost");
        let planes = planes.into_iter().map(|(_, index)| index).collect();
        Ok(Layout { fields, row_size, obs_fields, planes, reward, cost, terminated, truncated })
    }

    /// Each field that lives in the row behind the header: its index, its offset and its size.
    pub fn in_row(&self) -> impl Iterator<Item = [usize; 3]> {
        self.fields.iter().enumerate().filter_map(|(index, field)| match field.place {
            Place::Row { offset: offset @ HEADER_BYTES.. } => Some([index, offset, field.size]),
            _ => None,
        })
    }

    /// The bytes that one row takes with its planes, leaving out the heap.
    pub fn bytes_per_row(&self) -> usize {
        self.row_size + self.planes.iter().map(|&index| self.fields[index].stride()).sum::<usize>()
    }
}

/// The first word of a row: a byte each for `terminated`, `truncated` and the marks, then the timestep.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(transparent)]
pub struct Header(pub u64);

impl Header {
    const NO_OBS: u64 = 1 << 16;
    const UNKNOWN_START: u64 = 2 << 16;

    /// That of an episode's first row.
    #[inline]
    pub fn first(unknown_start: bool) -> Header {
        Header(u64::from(unknown_start) * Self::UNKNOWN_START)
    }

    /// That of the next row, after one that does not end its episode.
    #[inline]
    pub fn next(self) -> Header {
        Header(self.0 + (1 << 24))
    }

    #[inline]
    pub fn without_obs(self) -> Header {
        Header(self.0 | Self::NO_OBS)
    }

    #[inline]
    pub fn with_flags(self, terminated: bool, truncated: bool) -> Header {
        Header(self.0 | u64::from(terminated) | (u64::from(truncated) << 8))
    }

    /// How many steps of the episode came before this row's observation.
    #[inline]
    pub fn timestep(self) -> u64 {
        self.0 >> 24
    }

    #[inline]
    pub fn terminated(self) -> bool {
        self.0 & 0xff != 0
    }

    #[inline]
    pub fn truncated(self) -> bool {
        self.0 & 0xff00 != 0
    }

    /// The row ends an episode whose final observation is not known.
    #[inline]
    pub fn no_obs(self) -> bool {
        self.0 & Self::NO_OBS != 0
    }

    #[inline]
    pub fn unknown_start(self) -> bool {
        self.0 & Self::UNKNOWN_START != 0
    }

    #[inline]
    pub fn ends_episode(self) -> bool {
        self.0 & (0xffff | Self::NO_OBS) != 0
    }
}
