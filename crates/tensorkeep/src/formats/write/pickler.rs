//! Writes pickle instructions: only those of protocol 2 that `torch.load(weights_only=True)` accepts.

use super::refusal;
use crate::formats::pickle::opcodes::*;
use crate::util::error::Result;

pub(super) struct Pickler {
    pub bytes: Vec<u8>,
    remembered: u32,
}

impl Pickler {
    pub fn new() -> Self {
        Self { bytes: vec![PROTO, 2], remembered: 0 }
    }

    pub fn op(&mut self, opcode: u8) -> &mut Self {
        self.bytes.push(opcode);
        self
    }

    pub fn bool(&mut self, truth: bool) -> &mut Self {
        self.op(if truth { NEWTRUE } else { NEWFALSE })
    }

    pub fn int(&mut self, number: i64) -> &mut Self {
        match (u8::try_from(number), i32::try_from(number)) {
            (Ok(small), _) => self.op(BININT1).raw(&[small]),
            (_, Ok(medium)) => self.op(BININT).raw(&medium.to_le_bytes()),
            _ => self.long(&number.to_le_bytes()),
        }
    }

    /// At most 255 bytes of two's complement.
    pub fn long(&mut self, bytes: &[u8]) -> &mut Self {
        self.op(LONG1).raw(&[bytes.len() as u8]).raw(bytes)
    }

    pub fn float(&mut self, number: f64) -> &mut Self {
        self.op(BINFLOAT).raw(&number.to_be_bytes())
    }

    /// A tuple of them.
    pub fn naturals(&mut self, numbers: &[u64]) -> &mut Self {
        numbers.iter().fold(self.op(MARK), |pickler, &number| pickler.int(number as i64)).op(TUPLE)
    }

    /// Text that is known to be short.
    pub fn name(&mut self, name: &str) -> &mut Self {
        self.op(BINUNICODE).raw(&(name.len() as u32).to_le_bytes()).raw(name.as_bytes())
    }

    pub fn text(&mut self, utf8: &[u8]) -> Result<()> {
        let too_long = |_| refusal("a .pt file cannot hold a string of 4 GiB".into()).hint("pick a key without it");
        self.op(BINUNICODE).raw(&u32::try_from(utf8.len()).map_err(too_long)?.to_le_bytes()).raw(utf8);
        Ok(())
    }

    pub fn data(&mut self, data: &[u8]) -> Result<()> {
        self.begin_call("_codecs.encode").text(data.iter().copied().map(char::from).collect::<String>().as_bytes())?;
        self.name("latin1").end_call();
        Ok(())
    }

    pub fn global(&mut self, path: &str) -> &mut Self {
        let (module, name) = path.rsplit_once('.').unwrap_or(("builtins", path));
        self.op(GLOBAL).raw(format!("{module}\n{name}\n").as_bytes())
    }

    /// What is written from here to `end_call` are the arguments.
    pub fn begin_call(&mut self, callable: &str) -> &mut Self {
        self.global(callable).op(MARK)
    }

    pub fn end_call(&mut self) -> &mut Self {
        self.op(TUPLE).op(REDUCE)
    }

    pub fn empty_ordered_dict(&mut self) -> &mut Self {
        self.begin_call("collections.OrderedDict").end_call()
    }

    /// Puts the last value into the memo, and returns its number there.
    pub fn remember(&mut self) -> u32 {
        self.remembered += 1;
        let number = self.remembered;
        self.op(LONG_BINPUT).raw(&number.to_le_bytes());
        number
    }

    pub fn recall(&mut self, number: u32) -> &mut Self {
        self.op(LONG_BINGET).raw(&number.to_le_bytes())
    }

    fn raw(&mut self, bytes: &[u8]) -> &mut Self {
        self.bytes.extend_from_slice(bytes);
        self
    }
}
