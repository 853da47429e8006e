import json

import pytest

from baton_shared.rendering.templates.sandbox import SANDBOX


@pytest.mark.parametrize("num_rows", [1, 10_000])
@pytest.mark.parametrize("options", [{}, {"indent": 2}, {"separators": (",", ":"), "sort_keys": True}])
def test_tojson_writes_a_value_of_any_size_as_json_dumps_does(num_rows, options):
    value = {"rows": [{"z": 'caf\u00e9 <"\n\udc00', "a": [1e-7, 10**30, None, True, {}]}] * num_rows}
    written = SANDBOX.from_string("{{ value | tojson(**options) }}").render(value=value, options=options)
    assert written == json.dumps(value, ensure_ascii=False, **options)
