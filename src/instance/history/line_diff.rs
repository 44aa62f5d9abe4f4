//! The difference between two texts, line by line.

/// The unchanged lines that are shown on each side of a change.
const CONTEXT_LINES: usize = 2;
/// Bounds the table of the search for common lines. Beyond it, the changed part is shown as removed and added whole.
const MAX_TABLE_CELLS: usize = 1 << 20;

/// The hunks of a unified diff from `old` to `new`. It is empty if they have the same lines.
pub fn unified(old: &str, new: &str) -> String {
    let lines = marked_lines(&Vec::from_iter(old.lines()), &Vec::from_iter(new.lines()));
    let is_shown = |at: usize| {
        let near = &lines[at.saturating_sub(CONTEXT_LINES)..lines.len().min(at + CONTEXT_LINES + 1)];
        near.iter().any(|(mark, _)| *mark != ' ')
    };
    // A hunk's range on one side counts the lines that do not have the other side's mark.
    let range = |start: usize, end: usize, other: char| {
        let count = |lines: &[(char, &str)]| lines.iter().filter(|(mark, _)| *mark != other).count();
        let length = count(&lines[start..end]);
        format!("{},{length}", count(&lines[..start]) + length.min(1))
    };
    let (mut diff, mut end) = (String::new(), 0);
    while let Some(start) = (end..lines.len()).find(|at| is_shown(*at)) {
        end = (start..lines.len()).find(|at| !is_shown(*at)).unwrap_or(lines.len());
        diff += &format!("@@ -{} +{} @@\n", range(start, end, '+'), range(start, end, '-'));
        diff.extend(lines[start..end].iter().map(|(mark, line)| format!("{mark}{line}\n")));
    }
    diff
}

/// Every line of both texts in order, marked `-`, `+`, or with a space if it is in their longest common subsequence.
fn marked_lines<'a>(old: &[&'a str], new: &[&'a str]) -> Vec<(char, &'a str)> {
    let prefix = old.iter().zip(new).take_while(|(old, new)| old == new).count();
    let suffix = old[prefix..].iter().rev().zip(new[prefix..].iter().rev()).take_while(|(old, new)| old == new).count();
    let (removed, added) = (&old[prefix..old.len() - suffix], &new[prefix..new.len() - suffix]);

    let mut lines: Vec<_> = old[..prefix].iter().map(|line| (' ', *line)).collect();
    let (mut i, mut j) = (0, 0);
    if removed.len() * added.len() <= MAX_TABLE_CELLS {
        // `common[i][j]` is the length of the longest common subsequence of `removed[i..]` and `added[j..]`.
        let mut common = vec![vec![0_u32; added.len() + 1]; removed.len() + 1];
        for i in (0..removed.len()).rev() {
            for j in (0..added.len()).rev() {
                let without_one = common[i + 1][j].max(common[i][j + 1]);
                common[i][j] = if removed[i] == added[j] { common[i + 1][j + 1] + 1 } else { without_one };
            }
        }
        while i < removed.len() && j < added.len() {
            if removed[i] == added[j] {
                lines.push((' ', removed[i]));
                (i, j) = (i + 1, j + 1);
            } else if common[i + 1][j] >= common[i][j + 1] {
                lines.push(('-', removed[i]));
                i += 1;
            } else {
                lines.push(('+', added[j]));
                j += 1;
            }
        }
    }
    lines.extend(removed[i..].iter().map(|line| ('-', *line)));
    lines.extend(added[j..].iter().map(|line| ('+', *line)));
    lines.extend(old[old.len() - suffix..].iter().map(|line| (' ', *line)));
    lines
}
