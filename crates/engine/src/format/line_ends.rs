//! Unix, Windows and old Mac line ends. The text keeps them, since one inside quotes is data.

/// What ends the lines of a file.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum LineEnds {
    /// `\n`, with any `\r` before it. Elsewhere `\r` is data.
    #[default]
    Feed,
    /// Also a `\r` by itself, as on old Macs.
    FeedOrReturn,
}

impl LineEnds {
    /// Detects the line ends from the start of a file, if that has a line end outside quotes.
    pub fn of(text: &str) -> Option<Self> {
        let unquoted: String = text.split('"').step_by(2).collect();
        let first = unquoted.find(['\r', '\n'])?;
        let is_bare = !unquoted[first..].trim_start_matches('\r').starts_with('\n');
        let is_mac = is_bare && unquoted.matches('\r').count() > unquoted.matches('\n').count();
        Some(if is_mac { Self::FeedOrReturn } else { Self::Feed })
    }

    /// Where the first line end or `other` is. Of a `\r\n`, that may be either byte.
    #[inline]
    pub fn find_or(self, other: u8, bytes: &[u8]) -> Option<usize> {
        match self {
            Self::Feed => memchr::memchr2(other, b'\n', bytes),
            Self::FeedOrReturn => memchr::memchr3(other, b'\n', b'\r', bytes),
        }
    }

    pub fn find(self, bytes: &[u8]) -> Option<usize> {
        self.find_or(b'\n', bytes)
    }

    /// The length of the line end that `bytes` start with. Each `\r` that ends them counts as a part of one.
    pub fn length(self, bytes: &[u8]) -> Option<usize> {
        let returns = bytes.iter().take_while(|&&byte| byte == b'\r');
        let returns = if self == Self::Feed { returns.count() } else { returns.take(1).count() };
        match bytes.get(returns) {
            Some(b'\n') => Some(returns + 1),
            Some(_) if self == Self::Feed => None,
            _ => Some(returns).filter(|&returns| returns > 0),
        }
    }

    pub fn count(self, bytes: &[u8]) -> usize {
        let feeds = memchr::memchr_iter(b'\n', bytes).count();
        match self {
            Self::Feed => feeds,
            Self::FeedOrReturn => {
                feeds + memchr::memchr_iter(b'\r', bytes).filter(|at| bytes.get(at + 1) != Some(&b'\n')).count()
            }
        }
    }
}
