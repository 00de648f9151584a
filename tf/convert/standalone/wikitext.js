// Splits raw text as WikiText is split. This follows wikitext.py, which explains each rule.
//
//     Hello, (world) costs 1,000.50 in a well-known shop
//     Hello , ( world ) costs 1 @,@ 000 @.@ 50 in a well @-@ known shop

const LETTER = String.raw`[\p{L}\p{Nl}\p{No}]`;
const WORD_CHARACTER = String.raw`[\p{L}\p{N}_]`;
const WITH_ACCENTS = String.raw`[\p{L}\p{N}_\u0300-\u036f]`;
const PIECE = new RegExp(
  [
    "<unk>|<UNK>|<eos>|<formula>|@[-,.]@",
    String.raw`\.{2,}`,
    String.raw`(?:${LETTER}\.){2,}(?!${WORD_CHARACTER})`,
    `(?<=${WORD_CHARACTER})'${LETTER}${WITH_ACCENTS}*`,
    `${WITH_ACCENTS}+`,
    ".",
  ].join("|"),
  "gu",
);
const CURLY_APOSTROPHE = new RegExp(`(?<=${WORD_CHARACTER})’(?=${WORD_CHARACTER})`, "gu");
const WHOLE_WORD = /^(?:[\p{L}\p{N}]+|'(?:s|t|d|m|re|ve|ll))$/iu;
const LETTERS_AND_STOP = /^\p{L}+\.$/u;
const LOWER_CASE_START = /^\p{Lowercase}/u;
const ABBREVIATION =
  /^(?:Mrs?|Ms|Dr|Prof|St|Jr|Sr|Rev|Gov|Gen|Col|Maj|Capt|Lt|Sgt|Nr|Op|Bros|Inc|Ltd|pp|vs|var|ssp)\.$/;
const ABBREVIATION_OR_WORD = /^(?:Nos?|lit)\.$/;
const NUMBER_OR_UNKNOWN = /^(?:<unk>|<UNK>|.*\p{Nd}|[IVX]{2,}$)/u;
// Python's `isdigit` also takes superscripts, subscripts and circled digits.
const DIGIT = "[\\p{Nd}²³¹⁰⁴-⁹₀-₉①-⑨]";
const BETWEEN_DIGITS = new RegExp(`${DIGIT}>* <*${DIGIT}`, "u");
const BETWEEN_WORDS = /[\p{L}\p{N}]>* <*[\p{L}\p{N}]/u;

/** Returns the tokens of `words`. `ids` maps the vocabulary's tokens to their ids. */
export function splitPunctuation(words, ids, marksJoins) {
  return words.flatMap((word, index) => {
    const previous = words[index - 1] ?? "";
    const following = words[index + 1] ?? "";
    const endsSentence =
      LETTERS_AND_STOP.test(word) &&
      !LOWER_CASE_START.test(following) &&
      !isAbbreviation(previous, word, following, ids);
    const isToken = (ids.has(word) && !endsSentence) || WHOLE_WORD.test(word);
    return isToken ? [word] : splitWord(previous, word, following, ids, marksJoins);
  });
}

function splitWord(previous, word, following, ids, marksJoins) {
  const pieces = word.replace(CURLY_APOSTROPHE, "'").match(PIECE);
  const tokens = [];
  let followsAJoin = false;
  for (const [index, piece] of pieces.entries()) {
    const before = pieces[index - 1] ?? "";
    const after = pieces[index + 1] ?? "";
    const isJoin = joinsItsNeighbours(before, piece, after);
    const endsAbbreviation =
      piece === "." &&
      isAbbreviation(tokens.at(-2) ?? previous, `${before}.`, after || following, ids);
    if (isJoin && marksJoins) {
      tokens.push(`@${piece}@`);
    } else if (isJoin || followsAJoin || endsAbbreviation) {
      tokens[tokens.length - 1] += piece;
    } else {
      tokens.push(piece);
    }
    followsAJoin = isJoin && !marksJoins;
  }
  return tokens;
}

function joinsItsNeighbours(before, piece, after) {
  const neighbours = `${before} ${after}`;
  if (piece === "-") return BETWEEN_WORDS.test(neighbours);
  return (piece === "," || piece === ".") && BETWEEN_DIGITS.test(neighbours);
}

function isAbbreviation(previous, word, following, ids) {
  const stem = word.slice(0, -1);
  if (ABBREVIATION.test(word)) return true;
  if (ABBREVIATION_OR_WORD.test(word)) {
    const isWithinSentence =
      previous === "(" ||
      following === "," ||
      LOWER_CASE_START.test(following) ||
      NUMBER_OR_UNKNOWN.test(following);
    return isWithinSentence && (ids.has(word) || !ids.has(stem));
  }
  if (!(LETTERS_AND_STOP.test(word) && ids.has(word))) return false;
  const isInitial = [...stem].length === 1;
  return isInitial || ids.get(word) < (ids.get(stem) ?? Infinity);
}
