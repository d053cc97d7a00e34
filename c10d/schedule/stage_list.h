#ifndef TANDEM_C10D_SCHEDULE_STAGE_LIST_H_
#define TANDEM_C10D_SCHEDULE_STAGE_LIST_H_

#include <utility>

#include "tandem/c10d/schedule/work.h"

namespace tandem::c10d {

// The Works that are at one stage, in the order in which they reached it. The
// list is linked through the Works and does not own them, so adding or removing
// one takes constant time and no allocation.
//
// Thread-compatible.
class StageList {
 public:
  // Returns the first Work, or null. Work::next_at_stage leads to the others.
  Work* front() const { return front_; }

  // Appends `work`, which must be in no StageList.
  void Add(Work& work) {
    work.next_at_stage = nullptr;
    work.previous_at_stage = std::exchange(back_, &work);
    LinkAfter(work.previous_at_stage) = &work;
  }

  // Removes `work`, which must be in this list.
  void Remove(Work& work) {
    Work* const next = work.next_at_stage;
    LinkAfter(work.previous_at_stage) = next;
    (next != nullptr ? next->previous_at_stage : back_) =
        work.previous_at_stage;
  }

 private:
  // Returns the pointer to the Work after `previous`, or to the first Work if
  // `previous` is null.
  Work*& LinkAfter(Work* previous) {
    return previous != nullptr ? previous->next_at_stage : front_;
  }

  Work* front_ = nullptr;
  Work* back_ = nullptr;
};

}  // namespace tandem::c10d

#endif  // TANDEM_C10D_SCHEDULE_STAGE_LIST_H_
