//! Reads one kernel out of a PTX module.

use super::lexer::{Token, number, tokenize};
use super::{Declaration, Entry, Operand, Param, Refusal, Scope, Statement};

type Result<T> = std::result::Result<T, Refusal>;

/// What a kernel's parameters may take up together, before PTX 8.1.
const MAX_PARAM_BYTES: u64 = 4352;

pub fn parse<'a>(source: &'a str, entry_name: &str) -> Result<Entry<'a>> {
    let mut parser = Parser { tokens: tokenize(source), position: 0 };
    let (mut version, mut target) = ((0, 0), "");
    let mut shared_symbols = Vec::new();
    while parser.peek().is_some() {
        match parser.next()? {
            ".version" => version = parser.version()?,
            ".address_size" => parser.expect("64")?,
            ".target" => target = parser.next()?,
            ".visible" => {}
            ".extern" if parser.accept(".shared") => shared_symbols.push(parser.shared_symbol()?),
            ".entry" => {
                let name = parser.next()?;
                let entry = parser.entry()?;
                if name == entry_name {
                    return Ok(Entry { version, target, shared_symbols, ..entry });
                }
            }
            other => return parser.refuse(format!("`{other}` is not emulated")),
        }
    }
    parser.refuse(format!("the module has no kernel `{entry_name}`"))
}

struct Parser<'a> {
    tokens: Vec<Token<'a>>,
    position: usize,
}

impl<'a> Parser<'a> {
    fn version(&mut self) -> Result<(u32, u32)> {
        let text = self.next()?;
        match text.split_once('.').map(|(major, minor)| (major.parse(), minor.parse())) {
            Some((Ok(major), Ok(minor))) => Ok((major, minor)),
            _ => self.refuse(format!("expected a version, found `{text}`")),
        }
    }

    fn shared_symbol(&mut self) -> Result<&'a str> {
        if self.accept(".align") {
            self.number()?;
        }
        self.expect(".b8")?;
        let name = self.next()?;
        ["[", "]", ";"].into_iter().try_for_each(|text| self.expect(text))?;
        Ok(name)
    }

    fn entry(&mut self) -> Result<Entry<'a>> {
        let mut entry = Entry::default();
        self.expect("(")?;
        let mut end = 0;
        entry.params = self.list(")", |parser| parser.param(&mut end))?;
        loop {
            match self.next()? {
                "{" => break,
                ".maxntid" => entry.max_threads = Some(self.thread_count()?),
                ".reqntid" => entry.required_threads = Some(self.thread_count()?),
                ".reqnctapercluster" => entry.required_cluster = Some(self.thread_count()?),
                // Every launch gives the size of its clusters.
                ".explicitcluster" => {}
                ".minnctapersm" | ".maxnreg" => _ = self.number()?,
                other => return self.refuse(format!("`{other}` is not emulated")),
            }
        }
        self.body(&mut entry)?;
        Ok(entry)
    }

    /// Multiplies out the extents of a block or a cluster.
    fn thread_count(&mut self) -> Result<u64> {
        let mut threads = self.number()?;
        while self.accept(",") {
            threads = threads.saturating_mul(self.number()?);
        }
        Ok(threads)
    }

    /// Reads a parameter and places it after `end`, the end of those before it.
    fn param(&mut self, end: &mut u64) -> Result<Param<'a>> {
        self.expect(".param")?;
        let stated_alignment = if self.accept(".align") { Some(self.number()?) } else { None };
        let element_bytes = self.type_bytes()?;
        // What a pointer points to has no bearing on the parameter itself.
        if self.accept(".ptr") {
            self.accept(".global");
            self.expect(".align")?;
            self.number()?;
        }
        let name = self.next()?;
        let bytes = self.bracketed("[", "]")?.unwrap_or(1).saturating_mul(element_bytes);
        let offset = end.checked_next_multiple_of(stated_alignment.unwrap_or(element_bytes));
        match offset.filter(|offset| offset.saturating_add(bytes) <= MAX_PARAM_BYTES) {
            Some(offset) => {
                *end = offset + bytes;
                Ok(Param { name, offset: offset as usize, bytes: bytes as usize })
            }
            None => self.refuse(format!("`{name}` does not fit in {MAX_PARAM_BYTES} bytes")),
        }
    }

    fn body(&mut self, entry: &mut Entry<'a>) -> Result<()> {
        entry.scopes.push(Scope::default());
        let mut scope = 0;
        loop {
            match self.next()? {
                "{" => {
                    entry.scopes.push(Scope { parent: Some(scope), ..Scope::default() });
                    scope = entry.scopes.len() - 1;
                }
                "}" => match entry.scopes[scope].parent {
                    Some(parent) => scope = parent,
                    None => return Ok(()),
                },
                ".reg" => entry.scopes[scope].registers.extend(self.declarations()?),
                ".pragma" => _ = self.list(";", Self::next)?,
                directive if directive.starts_with('.') => {
                    return self.refuse(format!("`{directive}` is not emulated"));
                }
                label if self.accept(":") => {
                    if entry.scopes[scope].labels.insert(label, entry.statements.len()).is_some() {
                        return self.refuse(format!("the label `{label}` is defined twice"));
                    }
                }
                first => entry.statements.push(self.statement(first, scope)?),
            }
        }
    }

    fn declarations(&mut self) -> Result<Vec<Declaration<'a>>> {
        let is_predicate = self.accept(".pred");
        let wide = !is_predicate && self.type_bytes()? == 8;
        self.list(";", |parser| {
            Ok(Declaration {
                name: parser.next()?,
                count: parser.bracketed("<", ">")?,
                wide,
                is_predicate,
            })
        })
    }

    fn statement(&mut self, first: &'a str, scope: usize) -> Result<Statement<'a>> {
        let line = self.line();
        let (guard, opcode) =
            if first == "@" { (Some(self.scalar()?), self.next()?) } else { (None, first) };
        Ok(Statement { line, scope, guard, opcode, operands: self.list(";", Self::operand)? })
    }

    fn operand(&mut self) -> Result<Operand<'a>> {
        if self.accept("{") {
            return Ok(Operand::Vector(self.list("}", Self::scalar)?));
        }
        if !self.accept("[") {
            return self.scalar();
        }
        let base = Box::new(self.scalar()?);
        let mut offset = 0u64;
        while self.accept("+") {
            offset = offset.wrapping_add(self.number()?);
        }
        let mut coordinates = Vec::new();
        if self.accept(",") {
            self.expect("{")?;
            coordinates = self.list("}", Self::scalar)?;
        }
        self.expect("]")?;
        Ok(Operand::Address { base, offset, coordinates })
    }

    fn scalar(&mut self) -> Result<Operand<'a>> {
        let starts_number = |c: char| c == '-' || c.is_ascii_digit();
        if self.peek().is_some_and(|text| text.starts_with(starts_number)) {
            return Ok(Operand::Number(self.number()?));
        }
        Ok(match self.next()? {
            "!" => Operand::Negated(self.next()?),
            name if self.accept("|") => Operand::Pair(name, self.next()?),
            name => Operand::Name(name),
        })
    }

    fn type_bytes(&mut self) -> Result<u64> {
        match self.next()? {
            ".b8" | ".u8" | ".s8" => Ok(1),
            ".b16" | ".u16" | ".s16" | ".f16" => Ok(2),
            ".b32" | ".u32" | ".s32" | ".f32" => Ok(4),
            ".b64" | ".u64" | ".s64" => Ok(8),
            other => self.refuse(format!("the type `{other}` is not emulated")),
        }
    }

    /// Reads items with commas between them, up to and including `close`.
    fn list<T>(
        &mut self,
        close: &str,
        mut item: impl FnMut(&mut Self) -> Result<T>,
    ) -> Result<Vec<T>> {
        let mut items = Vec::new();
        while !self.accept(close) {
            if !items.is_empty() {
                self.expect(",")?;
            }
            items.push(item(self)?);
        }
        Ok(items)
    }

    fn bracketed(&mut self, open: &str, close: &str) -> Result<Option<u64>> {
        if !self.accept(open) {
            return Ok(None);
        }
        let value = self.number()?;
        self.expect(close)?;
        Ok(Some(value))
    }

    fn number(&mut self) -> Result<u64> {
        let negative = self.accept("-");
        let text = self.next()?;
        match number(text) {
            Some(bits)
                if negative && text.contains(['.', 'f', 'F']) && !text.contains(['x', 'X']) =>
            {
                Ok(bits ^ 1 << 31)
            }
            Some(value) => Ok(if negative { value.wrapping_neg() } else { value }),
            None => self.refuse(format!("expected a number, found `{text}`")),
        }
    }

    fn peek(&self) -> Option<&'a str> {
        self.tokens.get(self.position).map(|token| token.text)
    }

    fn next(&mut self) -> Result<&'a str> {
        let Some(text) = self.peek() else { return self.refuse("the text ends early".into()) };
        self.position += 1;
        Ok(text)
    }

    fn accept(&mut self, text: &str) -> bool {
        let found = self.peek() == Some(text);
        self.position += usize::from(found);
        found
    }

    fn expect(&mut self, text: &str) -> Result<()> {
        match self.next()? {
            found if found == text => Ok(()),
            found => self.refuse(format!("expected `{text}`, found `{found}`")),
        }
    }

    /// The line of the token last taken.
    fn line(&self) -> u32 {
        self.tokens[..self.position].last().map_or(1, |token| token.line)
    }

    fn refuse<T>(&self, reason: String) -> Result<T> {
        Err(Refusal { line: self.line(), reason })
    }
}
