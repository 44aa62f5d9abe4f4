//! The terminal while `top` has it: the alternate screen, and keys as they are pressed.

use std::io::{self, Read, Write};

use rustix::termios::{OptionalActions, Termios, tcgetattr, tcgetwinsize, tcsetattr};
use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};

use super::frame::{Line, Size};
use crate::cli::terminal::has_colour;

/// The alternate screen, with no cursor and no wrapping of lines; and the reverse.
const ENTER: &str = "\x1b[?1049h\x1b[?25l\x1b[?7l";
const LEAVE: &str = "\x1b[?7h\x1b[?25h\x1b[?1049l";

/// For a terminal that does not tell its size.
const DEFAULT_SIZE: Size = Size { columns: 80, rows: 24 };

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Key {
    Letter(char),
    Up,
    Down,
    Left,
    Right,
    PageUp,
    PageDown,
    Home,
    End,
    Interrupt,
    Suspend,
}

/// Dropping it gives the terminal back as it was, also in a panic.
pub struct Screen {
    original: Termios,
}

impl Screen {
    pub fn enter() -> io::Result<Self> {
        let screen = Self { original: tcgetattr(io::stdin())? };
        screen.take()?;
        Ok(screen)
    }

    fn take(&self) -> io::Result<()> {
        let mut raw = self.original.clone();
        raw.make_raw();
        tcsetattr(io::stdin(), OptionalActions::Now, &raw)?;
        write(ENTER)
    }

    fn give_back(&self) -> io::Result<()> {
        let left = write(LEAVE);
        tcsetattr(io::stdin(), OptionalActions::Now, &self.original)?;
        left
    }

    /// Stops the process as Ctrl-Z would, and returns when it is resumed.
    pub fn suspend(&self) -> io::Result<()> {
        self.give_back()?;
        signal_hook::low_level::raise(signal_hook::consts::SIGSTOP)?;
        self.take()
    }

    pub fn size(&self) -> Size {
        let known = tcgetwinsize(io::stdout()).ok().filter(|size| size.ws_col > 0 && size.ws_row > 0);
        known.map_or(DEFAULT_SIZE, |size| Size { columns: size.ws_col.into(), rows: size.ws_row.into() })
    }

    /// Replaces each row in one write, so that nothing flickers. There must be a line for every row.
    pub fn draw(&self, lines: &[Line]) -> io::Result<()> {
        let colour = has_colour(&io::stdout());
        let row = |(at, Line { style, text }): (usize, &Line)| match colour {
            true => format!("\x1b[{};1H\x1b[K{style}{text}{style:#}", at + 1),
            false => format!("\x1b[{};1H\x1b[K{text}", at + 1),
        };
        write(&lines.iter().enumerate().map(row).collect::<String>())
    }
}

impl Drop for Screen {
    fn drop(&mut self) {
        // It fails only if the terminal has gone.
        let _ = self.give_back();
    }
}

fn write(text: &str) -> io::Result<()> {
    let mut stdout = io::stdout().lock();
    stdout.write_all(text.as_bytes()).and_then(|()| stdout.flush())
}

/// The keys that are pressed, until the terminal has gone.
pub fn keys() -> io::Result<UnboundedReceiver<Key>> {
    let (sender, receiver) = unbounded_channel();
    let read = move || {
        let mut bytes = [0; 256];
        while let Ok(count @ 1..) = io::stdin().read(&mut bytes) {
            if parse(&bytes[..count]).into_iter().any(|key| sender.send(key).is_err()) {
                break;
            }
        }
    };
    std::thread::Builder::new().name("keys".to_owned()).spawn(read)?;
    Ok(receiver)
}

/// A terminal sends the whole escape sequence of a key at once.
fn parse(mut bytes: &[u8]) -> Vec<Key> {
    let mut keys = Vec::new();
    while let Some((&first, rest)) = bytes.split_first() {
        bytes = rest;
        match (first, rest) {
            (0x1b, [b'[' | b'O', sequence @ ..]) => {
                let length = sequence.iter().position(|byte| *byte >= b'@').map_or(sequence.len(), |at| at + 1);
                bytes = &sequence[length..];
                keys.extend(match &sequence[..length] {
                    b"A" => Some(Key::Up),
                    b"B" => Some(Key::Down),
                    b"C" => Some(Key::Right),
                    b"D" => Some(Key::Left),
                    b"5~" => Some(Key::PageUp),
                    b"6~" => Some(Key::PageDown),
                    b"H" | b"1~" => Some(Key::Home),
                    b"F" | b"4~" => Some(Key::End),
                    _ => None,
                });
            }
            (0x03, _) => keys.push(Key::Interrupt),
            (0x1a, _) => keys.push(Key::Suspend),
            (letter, _) => keys.push(Key::Letter(letter.into())),
        }
    }
    keys
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_letters_of_an_unknown_sequence_are_no_keys() {
        assert_eq!(
            parse(b"c\x1b[1;5C\x1bOB\x1b[6~\x03\x1b["),
            [Key::Letter('c'), Key::Down, Key::PageDown, Key::Interrupt]
        );
    }
}
