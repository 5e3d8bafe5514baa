//! Estimates the memory that values take, and deserialises them without running out of it.

use std::fmt;
use std::marker::PhantomData;

use serde::de::{Deserialize, Deserializer, Error as _, SeqAccess, Visitor};

use super::Value;
use crate::util::headroom;

/// The estimated size of a tagged value: a box, a name, and one node of a `BTreeMap`.
const TAGGED: usize = 1024;

/// What an allocator adds to a small block.
const OVERHEAD: usize = 32;

pub(super) trait Footprint {
    /// About how many bytes it has allocated, apart from those for the items of a list, tuple or dict.
    fn own_footprint(&self) -> usize;
}

impl Footprint for Value {
    fn own_footprint(&self) -> usize {
        match self {
            Self::Str(text) => OVERHEAD + text.len(),
            Self::Bytes(bytes) => OVERHEAD + bytes.len(),
            Self::Tagged(tagged) => TAGGED + tagged.value.own_footprint(),
            _ => 0,
        }
    }
}

impl Footprint for (Value, Value) {
    fn own_footprint(&self) -> usize {
        self.0.own_footprint() + self.1.own_footprint()
    }
}

impl Value {
    /// About how many bytes a copy takes.
    pub(super) fn footprint(&self) -> usize {
        size_of::<Self>() + self.own_footprint() + self.iter_parts().map(Self::footprint).sum::<usize>()
    }
}

/// Reads the items of a list, tuple or dict.
pub(super) fn items<'de, D: Deserializer<'de>, T: Deserialize<'de> + Footprint>(input: D) -> Result<Vec<T>, D::Error> {
    input.deserialize_seq(Items(PhantomData))
}

struct Items<T>(PhantomData<T>);

impl<'de, T: Deserialize<'de> + Footprint> Visitor<'de> for Items<T> {
    type Value = Vec<T>;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a sequence")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut input: A) -> Result<Vec<T>, A::Error> {
        // The stated length may be wrong, so the space reserved up front is capped.
        let (mut items, expected) = (Vec::new(), input.size_hint().unwrap_or(0).min(4096));
        headroom::reserve(&mut items, expected).map_err(A::Error::custom)?;
        while let Some(item) = input.next_element::<T>()? {
            let footprint = item.own_footprint();
            if footprint > 0 || items.len() == items.capacity() {
                headroom::count(footprint).map_err(A::Error::custom)?;
                headroom::reserve(&mut items, 1).map_err(A::Error::custom)?;
            }
            items.push(item);
        }
        Ok(items)
    }
}
