"""Published chat templates, each over a SentencePiece-style tokenizer with its own tags.

The families whose templates are not among them have one here that is written in their style.
"""

import json
import re

from tests.support.checkpoints import SHARED_DATA, shared_file

# Results stand inside the model's turn and name their tool, and strings have a tag for quotes.
GEMMA4 = r"""
{%- macro value(v) %}{{ '<|"|>' + v + '<|"|>' if v is string else v | tojson }}{% endmacro %}
{%- set state = namespace(in_turn=false, names={}) %}
{{- bos_token }}
{%- for tool in tools or [] %}{{ '<|tool>' + tool.function | tojson + '<tool|>' }}{% endfor %}
{%- for m in messages %}
  {%- if m.role == 'tool' %}
    {{- '<|tool_response>response:' + state.names[m.tool_call_id] + '{value:' + value(m.content) }}
    {{- '}<tool_response|>' }}
    {%- continue %}
  {%- endif %}
  {%- if not state.in_turn %}{{ '<|turn>' + m.role.replace('assistant', 'model') + '\n' }}
  {%- endif %}
  {%- if m.reasoning and 'user' not in messages[loop.index:] | map(attribute='role') %}
    {{- '<|channel>thought\n' + m.reasoning + '<channel|>' }}
  {%- endif %}
  {{- m.content.split('<channel|>')[-1] }}
  {%- for call in m.tool_calls %}
    {%- set state.names = dict(state.names, **{call.id: call.function.name}) %}
    {{- '<|tool_call>call:' + call.function.name + '{' }}
    {%- for k, v in call.function.arguments | dictsort %}
      {{- ('' if loop.first else ',') + k + ':' + value(v) }}
    {%- endfor %}
    {{- '}<tool_call|>' }}
  {%- endfor %}
  {%- set state.in_turn = m.tool_calls is defined %}
  {{- '' if state.in_turn else '<turn|>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}
  {{- '' if state.in_turn else '<|turn>model\n' }}
  {{- '<|channel>thought\n<channel|>' if enable_thinking is false }}
{%- endif %}
"""

# Reasoning is a part of the content, and stays in the history.
MINISTRAL3 = r"""
{{- bos_token }}
{%- if tools %}{{ '[AVAILABLE_TOOLS]' + tools | tojson + '[/AVAILABLE_TOOLS]' }}{% endif %}
{%- for m in messages %}
  {%- set tag = {'system': 'SYSTEM_PROMPT', 'user': 'INST', 'tool': 'TOOL_RESULTS'}.get(m.role) %}
  {%- if tag %}{{ '[' + tag + ']' + m.content + '[/' + tag + ']' }}{% continue %}{% endif %}
  {%- for part in ([{'text': m.content}] if m.content is string else m.content) %}
    {{- '[THINK]' + part.thinking + '[/THINK]' if part.type == 'thinking' else part.text }}
  {%- endfor %}
  {%- for call in m.tool_calls %}
    {{- '[TOOL_CALLS]' + call.function.name + '[ARGS]' + call.function.arguments | tojson }}
  {%- endfor %}
  {{- eos_token }}
{%- endfor %}
{#- Its tags: [INST] [/INST] [TOOL_RESULTS] [/TOOL_RESULTS] #}
"""

# It lists the tools and marks their results, but has no way to write a call.
LFM2 = r"""
{%- set system = messages[0].content if messages[0].role == 'system' else '' %}
{%- set listed = 'List of tools: <|tool_list_start|>' + tools | tojson + '<|tool_list_end|>' %}
{{- bos_token }}
{%- if system or tools %}
  {{- '<|im_start|>system\n' + [system, listed if tools] | select | join('\n') + '<|im_end|>\n' }}
{%- endif %}
{%- for m in messages if m.role != 'system' %}
  {%- set marked = '<|tool_response_start|>' + m.content + '<|tool_response_end|>' %}
  {{- '<|im_start|>' + m.role + '\n' + (marked if m.role == 'tool' else m.content) }}
  {{- '<|im_end|>\n' }}
{%- endfor %}
{{- '<|im_start|>assistant\n' if add_generation_prompt }}
{#- Its models' calls: <|tool_call_start|> <|tool_call_end|> #}
"""

# Calls are GLM's. Every reply has a block of reasoning, which is emptied once the user speaks.
SARVAM = r"""
{{- bos_token + '\n' }}
{%- if tools %}{{ '<|start_of_turn|><|tool_declare|>\n' + tools | tojson + '<|end_of_turn|>\n' }}
{%- endif %}
{%- for m in messages %}
  {{- '<|start_of_turn|><|' + m.role.replace('tool', 'observation') + '|>\n' }}
  {%- if m.role == 'assistant' %}
    {%- set inline, _, answer = m.content.rpartition('</think>') %}
    {%- set thought = m.reasoning_content or inline.replace('<think>', '') %}
    {%- set is_recent = 'user' not in messages[loop.index:] | map(attribute='role') %}
    {{- '<think>' + (thought | trim if is_recent else '') + '</think>' }}
    {{- '\n' + answer | trim if answer | trim }}
    {%- for call in m.tool_calls %}
      {{- '\n<tool_call>' + call.function.name + '\n' }}
      {%- for k, v in call.function.arguments | items %}
        {{- '<arg_key>' + k + '</arg_key>\n<arg_value>' + (v if v is string else v | tojson) }}
        {{- '</arg_value>\n' }}
      {%- endfor %}
      {{- '</tool_call>' }}
    {%- endfor %}
  {%- elif m.role == 'tool' %}{{ '<tool_response>\n' + m.content + '\n</tool_response>' }}
  {%- else %}{{ m.content }}
    {{- '<|nothink|>' if m.role == 'user' and enable_thinking is false }}
  {%- endif %}
  {{- '<|end_of_turn|>\n' }}
{%- endfor %}
{{- '<|start_of_turn|><|assistant|>\n' if add_generation_prompt }}
{#- Its roles: <|system|> <|user|> <|observation|> #}
"""

OWN = {
    "gemma4-style": GEMMA4,
    "ministral3-style": MINISTRAL3,
    "lfm2-style": LFM2,
    "sarvam-style": SARVAM,
}
TEMPLATES = [*OWN, *sorted(path.stem for path in SHARED_DATA.glob("published/templates/*.jinja"))]
_TAG = re.compile(
    r"<[|｜][^\s<>{}']+>|<\w+\|>|<(?:start|end)_of_\w+>|\[/?[A-Z_]{4,}\]"
    r"|</?(?:think|tool_call|tool_response|arg_key|arg_value)>"
)


def save_published(folder, name, tokenizer_file):
    """Only the template is at hand, so its tags become tokens of the kinds that models have."""
    source = OWN.get(name) or shared_file(f"published/templates/{name}.jinja").read_text()
    spec = json.loads(tokenizer_file.read_text())
    known = {token["content"] for token in spec["added_tokens"]}
    for token in spec["added_tokens"]:
        token["rstrip"] &= name.startswith("phi3")
    for tag in sorted({*_TAG.findall(source), "<|constrain|>", "</s>"} - known):
        flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
        special = not re.fullmatch(r"</?(think|tool_\w+|arg_\w+)>", tag)
        token_id = max(len(spec["model"]["vocab"]), spec["added_tokens"][-1]["id"] + 1)
        spec["added_tokens"].append({"id": token_id, "content": tag, "special": special, **flags})
    (folder / "tokenizer.json").write_text(json.dumps(spec))
    names = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    config = {"tokenizer_class": "LlamaTokenizer", "legacy": False, "chat_template": source}
    (folder / "tokenizer_config.json").write_text(json.dumps(config | names))
    return folder
