"""The steps by which `facts.grading` and `facts.replies` read what a model wrote.

1. `answer_key` finds the listed names, and `values` the numbers and dates.
2. `proposals` adds the names that are not listed, and joins those that stand together.
3. `commitments` chooses among a reply's proposals by their bearing on the question. `continuations` chooses the one
   that fills a statement's blank. Both read `descriptions`, such as "a lawyer and poet".

The words that they all go by are in `english`.
"""
