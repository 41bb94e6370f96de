import io
import json

from hypothesis import given
from hypothesis import strategies as st

from strata_agent.jobs.progress import json_history
from strata_agent.jobs.progress.appended import Appended
from strata_agent.jobs.progress.position import Unreadable

KEYS = st.sampled_from(["step", "Step", "global_step", "epoch", "loss", "val_loss", "a_loss", "max_steps"])
ROWS = st.dictionaries(KEYS, st.integers(0, 99) | st.sampled_from([None, "x", "7"]), min_size=1)
LINES = ROWS.map(lambda row: json.dumps(row) + "\n")
PIECES = LINES | LINES | st.sampled_from(["\n", "[1]\n", '{"step": 1', "2}\n", "saving\n", None])


def outcome(text, appended):
    try:
        return json_history.parse(io.BytesIO(text.encode()), len(text), None, appended)
    except Unreadable as error:
        return str(error)


@given(st.lists(PIECES, max_size=20))
def test_following_a_file_gives_what_reading_it_afresh_gives(pieces):
    text, appended = "", Appended()
    for piece in pieces:
        text = text.replace("1", "23") if piece is None else text + piece
        assert outcome(text, appended) == outcome(text, None)


def test_a_long_history_is_not_read_again_for_one_more_row():
    class Counted(io.BytesIO):
        taken = 0

        def read(self, size):
            self.taken += len(found := super().read(size))
            return found

    text, appended = '{"max_steps": 9}\n' + '{"step": 1}\n' * 10**5, Appended()
    assert outcome(text, appended).step == 1
    file = Counted(f'{text}{{"step": 2}}\n'.encode())
    found = json_history.parse(file, len(file.getvalue()), None, appended)
    assert (found.step, found.total_steps) == (2, 9) and file.taken < 2000
