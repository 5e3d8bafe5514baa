//! Reads a pickle as a graph of inert objects. Nothing is imported or called: a call is only written down.

mod input;
pub(super) mod integer;
mod machine;
pub(super) mod opcodes;

use std::borrow::Cow;

pub(super) use input::Input;

/// An index into [`Pickle::objects`].
pub(super) type Id = u32;

pub(super) enum Object {
    None,
    Bool(bool),
    Int(i64),
    /// Spelled as Python's `hex` does.
    BigInt(String),
    Float(f64),
    /// UTF-8, perhaps with lone surrogates.
    Str(Vec<u8>),
    /// A Python 2 `str`, which may be text or data.
    OldStr(Vec<u8>),
    Bytes(Vec<u8>),
    ByteArray(Vec<u8>),
    List(Vec<Id>),
    Tuple(Vec<Id>),
    Set(Vec<Id>),
    FrozenSet(Vec<Id>),
    /// Keys and values in turn.
    Dict(Vec<Id>),
    /// A class, function or constant, as `module.name`.
    Global(String),
    /// Something kept outside the pickle, such as a torch storage.
    Persistent(Id),
    Call(Box<Call>),
}

/// How an object would be made, and what would then be put into it.
#[derive(Default)]
pub(super) struct Call {
    pub callable: Id,
    pub args: Id,
    pub keywords: Option<Id>,
    pub state: Option<Id>,
    pub items: Vec<Id>,
    /// Keys and values in turn.
    pub entries: Vec<Id>,
}

pub(super) struct Pickle {
    objects: Vec<Object>,
    root: Id,
    /// In bytes.
    pub size: u64,
}

impl Pickle {
    pub fn root(&self) -> Node<'_> {
        Node { pickle: self, id: self.root }
    }

    /// Every object, in the order in which they were made.
    pub fn nodes(&self) -> impl Iterator<Item = Node<'_>> {
        (0..self.objects.len() as Id).map(|id| Node { pickle: self, id })
    }
}

/// An object, with the means to reach those inside it. Each accessor gives `None` for an object of another type.
#[derive(Clone, Copy)]
pub(super) struct Node<'a> {
    pickle: &'a Pickle,
    pub id: Id,
}

/// No tuple that describes a known object is longer, which keeps looking at one cheap.
const MOST_FIELDS: usize = 128;

impl<'a> Node<'a> {
    pub fn object(self) -> &'a Object {
        &self.pickle.objects[self.id as usize]
    }

    pub fn to(self, id: Id) -> Self {
        Self { id, ..self }
    }

    pub fn is_none(self) -> bool {
        matches!(self.object(), Object::None)
    }

    pub fn int(self) -> Option<i64> {
        match *self.object() {
            Object::Int(number) => Some(number),
            Object::Bool(truth) => Some(truth.into()),
            _ => None,
        }
    }

    pub fn natural(self) -> Option<u64> {
        self.int()?.try_into().ok()
    }

    pub fn truth(self) -> Option<bool> {
        self.int().map(|number| number != 0)
    }

    pub fn float(self) -> Option<f64> {
        if let Object::Float(number) = *self.object() { Some(number) } else { None }
    }

    /// Text that is short enough to be a name.
    pub fn name(self) -> Option<&'a str> {
        match self.object() {
            Object::Str(text) | Object::OldStr(text) if text.len() as u64 <= super::limits::NAME.most => {
                str::from_utf8(text).ok()
            }
            _ => None,
        }
    }

    pub fn global(self) -> Option<&'a str> {
        if let Object::Global(name) = self.object() { Some(name) } else { None }
    }

    /// What a list or tuple holds.
    pub fn items(self) -> Option<&'a [Id]> {
        if let Object::List(items) | Object::Tuple(items) = self.object() { Some(items) } else { None }
    }

    /// What a short list or tuple holds.
    pub fn fields(self) -> Option<Vec<Self>> {
        Some(self.items().filter(|items| items.len() <= MOST_FIELDS)?.iter().map(|&id| self.to(id)).collect())
    }

    /// A shape or strides, from a tuple or a `torch.Size`.
    pub fn naturals(self) -> Option<Vec<u64>> {
        let tuple = match self.args_of("torch.Size").as_deref() {
            Some(&[tuple]) => tuple,
            _ => self,
        };
        tuple.fields()?.into_iter().map(Self::natural).collect()
    }

    pub fn call(self) -> Option<&'a Call> {
        if let Object::Call(call) = self.object() { Some(call) } else { None }
    }

    /// The arguments, if this is a call of `callable`.
    pub fn args_of(self, callable: &str) -> Option<Vec<Self>> {
        let call = self.call().filter(|call| self.to(call.callable).global() == Some(callable))?;
        self.to(call.args).fields()
    }

    /// Before protocol 3, bytes are pickled as a call that encodes text.
    pub fn bytes(self) -> Option<Cow<'a, [u8]>> {
        if let Object::Bytes(data) | Object::ByteArray(data) | Object::OldStr(data) = self.object() {
            return Some(Cow::Borrowed(data));
        }
        match self.args_of("_codecs.encode").or_else(|| self.args_of("builtins.bytes"))?[..] {
            [] => Some(Cow::Borrowed(&[])),
            [text, codec] => text.encoded(codec).map(Cow::Owned),
            _ => None,
        }
    }

    /// This text as bytes, if the `codec` is Latin-1.
    pub fn encoded(self, codec: Self) -> Option<Vec<u8>> {
        let (Object::Str(text), Some("latin1" | "latin-1")) = (self.object(), codec.name()) else { return None };
        str::from_utf8(text).ok()?.chars().map(|c| u8::try_from(c).ok()).collect()
    }
}
