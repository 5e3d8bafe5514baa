//! The Python literals that `.npy` headers are written in.

use std::iter::Peekable;
use std::str::Chars;

use crate::formats::limits;
use crate::tree::Value;

/// `None` if it is malformed or nests too deep.
pub(in crate::formats) fn parse(text: &str) -> Option<Value> {
    let mut parser = Parser(text.chars().peekable());
    let value = parser.value(0)?;
    parser.peek().is_none().then_some(value)
}

/// Spells what `parse` gives, as Python's `repr` does for ordinary names.
pub(in crate::formats) fn spell(value: &Value) -> String {
    let list = |items: &[Value]| items.iter().map(spell).collect::<Vec<_>>().join(", ");
    let escape = |c: char| match c {
        '\\' | '\'' => format!("\\{c}"),
        _ if c.is_control() => format!("\\x{:02x}", u32::from(c)),
        _ => c.to_string(),
    };
    match value {
        Value::Str(text) => format!("'{}'", text.chars().map(escape).collect::<String>()),
        Value::List(items) => format!("[{}]", list(items)),
        Value::Tuple(items) => format!("({}{})", list(items), if items.len() == 1 { "," } else { "" }),
        other => other.to_string(),
    }
}

struct Parser<'a>(Peekable<Chars<'a>>);

impl Parser<'_> {
    fn peek(&mut self) -> Option<char> {
        while self.0.next_if(char::is_ascii_whitespace).is_some() {}
        self.0.peek().copied()
    }

    fn eat(&mut self, wanted: char) -> bool {
        self.peek() == Some(wanted) && self.0.next().is_some()
    }

    fn value(&mut self, depth: u64) -> Option<Value> {
        limits::NPY_NESTING.check(depth).ok()?;
        let item = |parser: &mut Self| parser.value(depth + 1);
        if self.eat('(') {
            self.items(')', item).map(Value::Tuple)
        } else if self.eat('[') {
            self.items(']', item).map(Value::List)
        } else if self.eat('{') {
            self.items('}', |parser| Some((item(parser).filter(|_| parser.eat(':'))?, item(parser)?))).map(Value::Dict)
        } else {
            let word: String =
                std::iter::from_fn(|| self.0.next_if(|&c| c.is_ascii_alphanumeric() || c == '-')).collect();
            // Python 2 wrote u'text' and 12L.
            match word.as_str() {
                "" | "u" => self.string().map(Value::Str),
                "True" | "False" => Some(Value::Bool(word == "True")),
                digits => digits.strip_suffix('L').unwrap_or(digits).parse().ok().map(Value::Int),
            }
        }
    }

    fn items<T>(&mut self, close: char, item: impl Fn(&mut Self) -> Option<T>) -> Option<Vec<T>> {
        let mut items = Vec::new();
        while !self.eat(close) {
            items.push(item(self)?);
            if !self.eat(',') && self.peek() != Some(close) {
                return None;
            }
        }
        Some(items)
    }

    fn string(&mut self) -> Option<String> {
        let (quote, mut text) = (self.0.next_if(|&c| c == '\'' || c == '"')?, String::new());
        loop {
            match self.0.next()? {
                '\\' => text.push(self.escaped()?),
                c if c == quote => return Some(text),
                c => text.push(c),
            }
        }
    }

    fn escaped(&mut self) -> Option<char> {
        let digits = match self.0.next()? {
            'n' => return Some('\n'),
            'r' => return Some('\r'),
            't' => return Some('\t'),
            c @ ('\\' | '\'' | '"') => return Some(c),
            'x' => 2,
            'u' => 4,
            'U' => 8,
            _ => return None,
        };
        char::from_u32((0..digits).try_fold(0, |code, _| Some(code << 4 | self.0.next()?.to_digit(16)?))?)
    }
}
