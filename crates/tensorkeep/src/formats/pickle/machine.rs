//! The stack machine that pickles are programs for.

use std::collections::HashMap;

use super::opcodes::*;
use super::{Call, Id, Input, Object, Pickle, integer};
use crate::formats::limits;
use crate::util::error::{Error, ErrorKind, Result};

/// Modules that have had other names, and what they are called now.
const RENAMED: &[(&str, &str)] = &[
    ("__builtin__", "builtins"),
    ("copy_reg", "copyreg"),
    ("numpy.core.multiarray", "numpy._core.multiarray"),
    ("numpy.core.numeric", "numpy._core.numeric"),
    ("pathlib._local", "pathlib"),
    ("torch.tensor", "torch._tensor"),
];

struct Machine<'a, 'b> {
    input: &'a mut Input<'b>,
    pickle: Pickle,
    stack: Vec<Id>,
    marks: Vec<usize>,
    memo: HashMap<u64, Id>,
    steps: u64,
}

impl Pickle {
    /// Reads one pickle, and leaves `input` just after it.
    pub fn read(input: &mut Input) -> Result<Self> {
        let (start, pickle) = (input.position, Self { objects: Vec::new(), root: 0, size: 0 });
        let mut machine =
            Machine { input, pickle, stack: Vec::new(), marks: Vec::new(), memo: HashMap::new(), steps: 0 };
        loop {
            machine.steps += 1;
            limits::PICKLE_STEPS.check(machine.steps)?;
            match machine.input.number(1)? as u8 {
                STOP => break,
                opcode => machine.step(opcode)?,
            }
        }
        let root = machine.pop()?;
        // Values that ended up nowhere would be lost without a word.
        if !machine.stack.is_empty() || !machine.marks.is_empty() {
            return Err(machine.fault("it stops with values left over"));
        }
        Ok(Self { root, size: machine.input.position - start, ..machine.pickle })
    }
}

impl Machine<'_, '_> {
    fn step(&mut self, opcode: u8) -> Result<()> {
        let input = &mut *self.input;
        let object = match opcode {
            NONE => Object::None,
            NEWTRUE | NEWFALSE => Object::Bool(opcode == NEWTRUE),
            BININT1 => Object::Int(input.number(1)? as i64),
            BININT2 => Object::Int(input.number(2)? as i64),
            BININT => Object::Int((input.number(4)? as i32).into()),
            LONG1 => integer::from_bytes(input.counted(1)?),
            LONG4 => integer::from_bytes(input.counted(4)?),
            INT | LONG => match input.line()?.as_str() {
                truth @ ("00" | "01") if opcode == INT => Object::Bool(truth == "01"),
                digits => {
                    // Converting takes time with the square of the length.
                    self.steps += (digits.len() as u64).pow(2) / 64;
                    integer::from_decimal(digits.trim_end_matches('L'))
                        .ok_or_else(|| self.fault("a number is malformed"))?
                }
            },
            BINFLOAT => Object::Float(f64::from_bits(input.number(8)?.swap_bytes())),
            SHORT_BINUNICODE => Object::Str(input.counted(1)?),
            BINUNICODE => Object::Str(input.counted(4)?),
            BINUNICODE8 => Object::Str(input.counted(8)?),
            SHORT_BINSTRING => Object::OldStr(input.counted(1)?),
            BINSTRING => Object::OldStr(input.counted(4)?),
            SHORT_BINBYTES => Object::Bytes(input.counted(1)?),
            BINBYTES => Object::Bytes(input.counted(4)?),
            BINBYTES8 => Object::Bytes(input.counted(8)?),
            BYTEARRAY8 => Object::ByteArray(input.counted(8)?),
            EMPTY_LIST => Object::List(Vec::new()),
            EMPTY_TUPLE => Object::Tuple(Vec::new()),
            EMPTY_DICT => Object::Dict(Vec::new()),
            EMPTY_SET => Object::Set(Vec::new()),
            TUPLE => Object::Tuple(self.pop_marked()?),
            TUPLE1 | TUPLE2 | TUPLE3 => Object::Tuple(self.pop_several(usize::from(opcode - TUPLE1) + 1)?),
            FROZENSET => Object::FrozenSet(self.pop_marked()?),
            BINPERSID => Object::Persistent(self.pop()?),
            GLOBAL => global(&input.line()?, &input.line()?),
            STACK_GLOBAL => self.stack_global()?,
            EXT1 | EXT2 | EXT4 => Object::Global(format!("copyreg.extension_{}", input.number(1 << (opcode - EXT1))?)),
            REDUCE | NEWOBJ | NEWOBJ_EX => {
                let keywords = (opcode == NEWOBJ_EX).then(|| self.pop()).transpose()?;
                let (args, callable) = (self.pop()?, self.pop()?);
                if !matches!(self.pickle.objects[args as usize], Object::Tuple(_)) {
                    return Err(self.fault("a call's arguments are not a tuple"));
                }
                Object::Call(Box::new(Call { callable, args, keywords, ..Call::default() }))
            }
            OBJ => {
                let marked = self.pop_marked()?;
                let (&callable, args) = marked.split_first().ok_or_else(|| self.fault("an object has no class"))?;
                Object::Call(Box::new(Call {
                    callable,
                    args: self.add(Object::Tuple(args.to_vec())),
                    ..Call::default()
                }))
            }
            _ => return self.rearrange(opcode),
        };
        let id = self.add(object);
        self.stack.push(id);
        Ok(())
    }

    /// The instructions that make no new object.
    fn rearrange(&mut self, opcode: u8) -> Result<()> {
        match opcode {
            PROTO => {
                if let version @ 6.. = self.input.number(1)? {
                    let message = format!("unknown pickle protocol {version}");
                    return Err(Error::new(ErrorKind::Unsupported, message).hint("save it with protocol 5 or lower"));
                }
            }
            FRAME => _ = self.input.number(8)?,
            MARK => self.marks.push(self.stack.len()),
            POP => _ = self.pop()?,
            POP_MARK => _ = self.pop_marked()?,
            DUP => self.stack.push(self.top()?),
            MEMOIZE => _ = self.memo.insert(self.memo.len() as u64, self.top()?),
            BINPUT | LONG_BINPUT => {
                let key = self.input.number(if opcode == BINPUT { 1 } else { 4 })?;
                self.memo.insert(key, self.top()?);
            }
            BINGET | LONG_BINGET => {
                let key = self.input.number(if opcode == BINGET { 1 } else { 4 })?;
                self.stack
                    .push(*self.memo.get(&key).ok_or_else(|| self.fault("it recalls a value that it never stored"))?);
            }
            APPEND | BUILD => self.pop_several(1).and_then(|one| self.put_into_top(opcode, one))?,
            SETITEM => self.pop_several(2).and_then(|pair| self.put_into_top(opcode, pair))?,
            APPENDS | SETITEMS | ADDITEMS => self.pop_marked().and_then(|all| self.put_into_top(opcode, all))?,
            _ => return Err(self.fault(&format!("torch.save writes no instruction {opcode:#04x}"))),
        }
        Ok(())
    }

    fn put_into_top(&mut self, opcode: u8, ids: Vec<Id>) -> Result<()> {
        let (top, is_pairs) = (self.top()?, ids.len().is_multiple_of(2));
        match (opcode, &mut self.pickle.objects[top as usize]) {
            (APPEND | APPENDS, Object::List(items)) | (ADDITEMS, Object::Set(items)) => items.extend(ids),
            (APPEND | APPENDS | ADDITEMS, Object::Call(call)) => call.items.extend(ids),
            (SETITEM | SETITEMS, Object::Dict(entries)) if is_pairs => entries.extend(ids),
            (SETITEM | SETITEMS, Object::Call(call)) if is_pairs => call.entries.extend(ids),
            (BUILD, Object::Call(call)) if call.state.is_none() => call.state = ids.first().copied(),
            _ => return Err(self.fault("it puts values into something that cannot hold them")),
        }
        Ok(())
    }

    fn stack_global(&mut self) -> Result<Object> {
        let (name, module, any) = (self.pop()?, self.pop()?, self.pickle.root());
        let (Some(module), Some(name)) = (any.to(module).name(), any.to(name).name()) else {
            return Err(self.fault("a class's name is too long, or is not text"));
        };
        // Recalled names are copied, so their length counts too.
        self.steps += (module.len() + name.len()) as u64 / 8;
        Ok(global(module, name))
    }

    fn add(&mut self, object: Object) -> Id {
        self.pickle.objects.push(object);
        (self.pickle.objects.len() - 1) as Id
    }

    /// Where the last `count` values start. None of them may be from before the latest mark.
    fn start_of_last(&self, count: usize) -> Result<usize> {
        let start =
            self.stack.len().checked_sub(count).filter(|start| self.marks.last().is_none_or(|mark| start >= mark));
        start.ok_or_else(|| self.fault("it takes a value from an empty stack"))
    }

    fn top(&self) -> Result<Id> {
        Ok(self.stack[self.start_of_last(1)?])
    }

    fn pop(&mut self) -> Result<Id> {
        Ok(self.stack.remove(self.start_of_last(1)?))
    }

    fn pop_several(&mut self, count: usize) -> Result<Vec<Id>> {
        Ok(self.stack.drain(self.start_of_last(count)?..).collect())
    }

    fn pop_marked(&mut self) -> Result<Vec<Id>> {
        let mark = self.marks.pop().ok_or_else(|| self.fault("a mark is missing"))?;
        Ok(self.stack.drain(mark..).collect())
    }

    fn fault(&self, what: &str) -> Error {
        Error::damaged(format!("its pickle is malformed at byte {}: {what}", self.input.position))
    }
}

fn global(module: &str, name: &str) -> Object {
    let module = RENAMED.iter().find(|(old, _)| *old == module).map_or(module, |(_, new)| new);
    Object::Global(format!("{module}.{name}"))
}
