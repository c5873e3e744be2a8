//! Decodes the pictures of a round on all cores, each file and each packet once.

use super::cast::Cast;
use crate::codec::{jpeg, video};
use crate::dtype::Dtype;
use crate::error::fail;
use crate::layout::{Codec, Field};
use crate::os::threads;
use crate::row::Row;
use crate::view::View;
use crate::{Error, Result};

/// A place in the batch, and the picture that belongs there.
struct Wanted<'a, 'view> {
    bytes: &'a [u8],
    frame: u32,
    row: Row<'view>,
    cast: Cast<'a>,
    slot: &'a mut [u8],
}

impl Wanted<'_, '_> {
    fn fill(&mut self, pixels: &[u8]) {
        match self.cast.dtype {
            Dtype::Uint8 => self.slot.copy_from_slice(pixels),
            _ => self.cast.apply(Dtype::Uint8, pixels, self.slot),
        }
    }
}

pub fn decode<'a>(
    view: &'a impl View,
    field: &Field,
    codec: Codec,
    places: Vec<(Row<'_>, Cast<'a>, &'a mut [u8])>,
) -> Result<()> {
    let Some(shape) = field.picture_shape() else { fail!(Invalid, "{} holds no pictures", field.name) };
    let mut wanted = Vec::with_capacity(places.len());
    for (row, cast, slot) in places {
        match if row == Row::zeros() { (&[][..], 0) } else { view.encoded_picture(row, field)? } {
            ([], _) => slot.fill(0),
            (bytes, frame) => wanted.push(Wanted { bytes, frame, row, cast, slot }),
        }
    }
    wanted.sort_unstable_by_key(|it| (it.bytes.as_ptr(), it.frame));
    let tasks: Vec<_> = wanted.chunk_by_mut(|first, second| std::ptr::eq(first.bytes, second.bytes)).collect();
    threads::try_each_long(tasks.into_iter(), |same| {
        let outcome = match codec {
            Codec::Jpeg(settings) => {
                from_file(same, field.size(), |bytes, value| jpeg::decode(settings, bytes, shape, value))
            }
            _ => from_group(same, shape),
        };
        let Err(Error::Format(reason)) = outcome else { return outcome };
        fail!(Format, "{}: the picture at {} does not decode: {reason}", field.name, view.whereabouts(same[0].row))
    })
}

fn from_file(
    same: &mut [Wanted],
    size: usize,
    decode: impl Fn(&[u8], &mut [u8]) -> std::result::Result<(), String>,
) -> Result<()> {
    let (bytes, mut apart) = (same[0].bytes, Vec::new());
    let (pixels, others) = match same {
        [first, others @ ..] if first.cast.dtype == Dtype::Uint8 => (&mut *first.slot, others),
        all => {
            apart.resize(size, 0);
            (&mut apart[..], all)
        }
    };
    decode(bytes, pixels).map_err(Error::Format)?;
    others.iter_mut().for_each(|other| other.fill(pixels));
    Ok(())
}

fn from_group(same: &mut [Wanted], shape: [usize; 3]) -> Result<()> {
    let (group, mut frames, mut filled) = (same[0].bytes, same.iter().map(|it| it.frame).collect::<Vec<_>>(), 0);
    frames.dedup();
    video::library()?.decode(group, &frames, shape, &mut |frame, pixels| {
        while same.get(filled).is_some_and(|it| it.frame == frame) && pixels.len() == shape.iter().product::<usize>() {
            same[filled].fill(pixels);
            filled += 1;
        }
    })?;
    if let Some(missing) = same.get(filled) {
        fail!(Format, "its packets give no frame {}", missing.frame);
    }
    Ok(())
}
